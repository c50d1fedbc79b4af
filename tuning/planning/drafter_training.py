"""Distils a sweep's draft model on the search half of the log, so that the result can be tested on the holdout."""

import logging
import math
import time
from dataclasses import replace
from pathlib import Path

from outrider.pipelines.decoder import Decoder
from outrider.platform.backends.loader import resolve_device
from outrider.platform.core.errors import InputError, OutriderError, first_line
from outrider.platform.profiling import machine
from outrider.platform.profiling.flops import flops_per_token
from outrider.platform.prompts import Prompt, sample_prompts
from outrider.platform.text.tokenizer import Tokenizer
from outrider.tuning.output.names import DECODER
from outrider.tuning.planning.budget import RequestLengths
from outrider.tuning.planning.speed import TargetSpeed
from outrider.tuning.progress import ProgressCallback
from outrider.tuning.sweep.config import SweepConfig
from outrider.tuning.sweep.pool import has_cluster
from outrider.tuning.sweep.space import fixed_configs
from outrider.tuning.sweep.trained_drafter import uses_draft_model

log = logging.getLogger(__name__)

MIN_LOG_PROMPTS = 64  # half of them are trained on
MIN_AFFORDABLE_TOKENS = 100_000  # of prompts and replies. With time for fewer, the search makes better use of it
MAX_TEXTS = 20_000
_OPTIONS = {"epochs": 1, "batch": 4, "learning_rate": 7e-5, "sharpness": 2, "held_out": 16}
_GENERATION_BATCH = 32  # kept small, since the requests in flight at the generation deadline are dropped
_OVERRUN = 1.4  # training is stopped once it has taken this many times its share of the time
# A token's training takes three times the arithmetic of its prefill, and torch does that at 0.3 of the rate of the
# engine's kernels. The rate is from SmolLM2 on two cores.
_TRAINING_COST = 10
_BYTES_PER_WEIGHT = 24  # the float32 weight, its gradient, AdamW's two moments, and copies for evaluation and export


class _OutOfTime(OutriderError):
    """Training has reached its deadline."""


def reason_not_to_train(sweep: SweepConfig, decoder: Decoder, is_remote: bool) -> str | None:
    """Why no drafter can be trained for this sweep, however much time there is, or None."""
    config, file = sweep.decoder, sweep.unchecked_file
    draft = decoder.draft_checkpoint if config.draft else None
    if not draft or decoder.tokenizer.vocab_differences(Tokenizer(draft)):
        return "training starts from a --draft that is a whole model, with the target's tokenizer"
    if not any(uses_draft_model(each, config) for each in fixed_configs(sweep.space)):
        return "none of the methods uses a draft model"
    if not file or file.is_trace or len(file.prompts) < MIN_LOG_PROMPTS:
        return f"training needs a log with the text of at least {MIN_LOG_PROMPTS} requests"
    if is_remote or has_cluster() or config.placement != "local" or sweep.profile:
        return "training needs the models and --out on this machine. Use `outrider train draft`"
    if config.lora:
        return "training learns from one model, and the decoder has LoRA adapters"
    needed = (_BYTES_PER_WEIGHT * flops_per_token(draft) + 2 * flops_per_token(decoder.checkpoint)) / 2
    if needed > machine.memory_bytes(resolve_device(config)):
        return f"training would need about {needed / 1e9:.0f} GB of memory"
    return None


def affordable_tokens(decoder: Decoder, speed: TargetSpeed, lengths: RequestLengths, seconds: float) -> float:
    """An estimate of the prompts' and replies' tokens that can be generated and trained on in this time."""
    generation_s = speed.request_seconds(*lengths, _GENERATION_BATCH) / sum(lengths)
    return seconds / (generation_s + _training_cost(decoder) * speed.prefill_token_s)


def _training_cost(decoder: Decoder) -> float:
    """The time to train the draft model on a token, over the time of the target's prefill of it."""
    assert decoder.draft_checkpoint
    return _TRAINING_COST * flops_per_token(decoder.draft_checkpoint) / flops_per_token(decoder.checkpoint)


def training_prompts(sweep: SweepConfig, rows: list[Prompt], decoder: Decoder, count: int) -> list[Prompt]:
    """At most `count` of the log's rows, and at most half of them. None has the tokens of a holdout prompt."""

    def tokens(prompt: Prompt) -> tuple[int, ...]:
        return tuple(decoder.make_job(prompt, sweep.params, sweep.settings.raw)[0])

    seen = set(map(tokens, sweep.holdout_prompts))

    def is_new(prompt: Prompt) -> bool:
        try:
            ids = tokens(prompt)
        except InputError:  # the sweep reports the bad rows that it uses itself
            return False
        was_seen = ids in seen
        seen.add(ids)
        return not was_seen

    count = min(count, len(rows) // 2)
    search = list(filter(is_new, sweep.search_prompts[:count]))
    return search + (
        sample_prompts(rows, count - len(search), sweep.settings.seed, is_new) if count > len(search) else []
    )


def train_drafter(
    sweep: SweepConfig,
    decoder: Decoder,
    prompts: list[Prompt],
    folder: Path,
    seconds: float,
    progress: ProgressCallback,
) -> bool:
    """Trains or resumes the draft model in `folder`. Returns whether it finished, since a sweep goes on without it.

    The target answers as many of the prompts as leave time to train on them, so no reply's length need be known.
    """
    from transformers.utils.logging import disable_progress_bar

    from outrider.tuning.training.experiment import Experiment
    from outrider.tuning.training.train import train  # which imports transformers' models

    started = time.monotonic()
    deadline = math.inf if (folder / DECODER).exists() else started + _OVERRUN * seconds  # a finished drafter is kept

    def report(description: str, done: int, total: int) -> None:
        progress(f"drafter: {description}", done, total)
        if done < total and time.monotonic() > deadline:
            raise _OutOfTime("Its share of the time ran out. The same command resumes it.")

    settings, params = sweep.settings, replace(sweep.params, stop=())
    # A training that has begun gets no new texts, since a run's checkpoint belongs to one set of texts.
    generation_s = 0 if (folder / "runs").exists() else seconds / (1 + _training_cost(decoder))
    config = replace(sweep.decoder, max_batch=min(sweep.decoder.max_batch, _GENERATION_BATCH))
    experiment = Experiment("draft", config, prompts, params, settings.raw, _OPTIONS, tracking=settings.tracking)
    experiment = replace(experiment, generation_deadline=started + generation_s)
    disable_progress_bar()  # transformers' bar would draw over the sweep's
    try:
        result = train(experiment, folder, report)
    except (OutriderError, MemoryError, OSError, RuntimeError) as error:  # torch's lack of memory is a RuntimeError
        log.warning("The sweep goes on without a trained drafter. %s", first_line(error))
        return False
    finally:
        machine.release_memory(resolve_device(sweep.decoder))
    before, after = (result.metrics.get(f"held_out/{name}", 0) for name in ("agreement_before", "agreement"))
    log.info(
        "Trained a drafter on %d requests. It guesses %.1f%% of tokens, from %.1f%%.",
        result.texts,
        100 * after,
        100 * before,
    )
    return True
