"""Checks that each file under `quantized` would serve a sweep's requests as the original model does.

Trials give every model the original's token ids. A server takes its chat template, tokenizer and sampling defaults from
the model that `best.yaml` names, and the KL divergence shows no difference in those.
"""

import logging

from outrider.pipelines.decoder import Decoder
from outrider.platform.core.errors import InputError
from outrider.tuning.method_config import with_settings
from outrider.tuning.sweep.config import SweepConfig
from outrider.tuning.sweep.space import WEIGHTS, setting_choices

log = logging.getLogger(__name__)


def check_quantized_copies(sweep: SweepConfig, original: Decoder) -> None:
    """Raises for a copy that turns a prompt into other tokens, and warns of one with other sampling defaults."""
    for settings in setting_choices(sweep.space, WEIGHTS):
        if "model" in settings:
            _check_copy(sweep, original, Decoder(with_settings(original.config, settings)))


def _check_copy(sweep: SweepConfig, original: Decoder, copy: Decoder) -> None:
    subject, changed = f"quantized lists {copy.config.model}", set[str]()
    for prompt in (*sweep.search_prompts, *sweep.holdout_prompts):
        expected_ids, expected = original.make_job(prompt, sweep.params, sweep.settings.raw)
        try:
            ids, params = copy.make_job(prompt, sweep.params, sweep.settings.raw)
        except InputError as error:
            raise InputError(f"{subject}, which cannot take a prompt that the model can. {error}") from None
        if ids != expected_ids:
            raise InputError(
                f"{subject}, whose chat template or tokenizer gives {prompt.where or 'a prompt'} other tokens than "
                f"those of {original.config.model}. Its replies would change beyond max_kl. Leave it out."
            )
        changed |= {name for name, value in vars(params).items() if value != getattr(expected, name)}
    if changed:
        log.warning(
            "%s, which has other defaults for %s. It is measured with the defaults of %s, and would be served with "
            "its own.",
            subject,
            ", ".join(sorted(changed)),
            original.config.model,
        )
