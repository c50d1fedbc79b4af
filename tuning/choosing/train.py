"""A whole choice: check, write the text, search, save."""

import pkgutil
from dataclasses import replace
from pathlib import Path

from outrider.pipelines.decoder import Decoder
from outrider.platform.config import DecoderConfig, anchored
from outrider.platform.errors import InputError
from outrider.platform.schema import build
from outrider.tuning.choosing import CHOICES
from outrider.tuning.choosing.choice import Choice
from outrider.tuning.measure import Progress, no_progress
from outrider.tuning.training.experiment import Experiment, claimed
from outrider.tuning.training.migration import upgrade_folder
from outrider.tuning.training.teacher import Teacher
from outrider.tuning.training.texts import append_text, read_texts
from outrider.tuning.training.train import Outcome, distinct_jobs, shared_settings


def train(experiment: Experiment, out: Path, progress: Progress = no_progress) -> Outcome:
    """`out` may be the folder of any training with the same model, prompts and sampling, whose text is then used."""
    name, out = experiment.kind, out.resolve()
    choice: Choice = pkgutil.resolve_name(CHOICES[name])
    config = replace(experiment.decoder, **anchored(shared_settings(experiment.decoder), Path()))
    options = build(choice.options, experiment.options, f"{name} option")
    if experiment.workers > 1 or experiment.tracking:
        raise InputError(f"train {name} takes no --workers or --tracking. Leave them out.")
    target = Decoder(replace(config, method="plain", options={}, draft=None))
    choice.check(options, config, target)
    jobs = distinct_jobs(experiment, target)
    target.check_weights(with_draft=False)

    fingerprints = experiment.fingerprints(name, target.checkpoint)
    del fingerprints["kind"]
    upgrade_folder(out, config, target.checkpoint)
    with claimed(out, fingerprints, (file := f"{name}.yaml",)):
        texts = {key: text for key, text in read_texts(out / "text.jsonl").items() if key in jobs}
        unanswered = {key: job for key, job in jobs.items() if key not in texts}
        for example in Teacher(config, ()).write(unanswered, target.tokenizer.end_ids):
            append_text(out / "text.jsonl", example.text)
            texts[example.text.key] = example.text
            progress("writing the training text", len(texts), len(jobs))
        settings, metrics = choice.choose(options, config, [texts[key] for key in sorted(texts)], out, progress)
        DecoderConfig.from_values(shared_settings(config), settings).write(out / file)
    return Outcome(name, len(texts), sum(len(text.reply) for text in texts.values()), 0, metrics, str(out / file), None)
