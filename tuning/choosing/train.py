"""A whole choice: check, write the text, search, save."""

import pkgutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from outrider.pipelines.decoder import Decoder
from outrider.platform.config import anchored
from outrider.platform.errors import InputError
from outrider.platform.schema import build
from outrider.tuning.choosing import CHOICES
from outrider.tuning.choosing.choice import Choice
from outrider.tuning.measure import Progress, no_progress
from outrider.tuning.output.names import CHOICE_FILES
from outrider.tuning.training.experiment import Experiment
from outrider.tuning.training.folder import export, open_training_folder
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
    source = experiment, target.checkpoint
    with open_training_folder(out, fingerprints, source, exports=CHOICE_FILES[name], is_tracked=False) as output:
        out = output.folder
        texts = {key: text for key, text in read_texts(out / "text.jsonl").items() if key in jobs}
        unanswered = {key: job for key, job in jobs.items() if key not in texts}
        for example in Teacher(config, ()).write(unanswered, target.tokenizer.end_ids):
            append_text(out / "text.jsonl", example.text)
            texts[example.text.key] = example.text
            progress("writing the training text", len(texts), len(jobs))
        metrics: dict[str, float] = {}

        def choose(folder: Path) -> dict[str, Any]:
            chosen = choice.choose(options, config, [texts[key] for key in sorted(texts)], folder, progress)
            metrics.update(chosen.metrics)
            return chosen.settings

        decoder_file = export(output, choose, shared_settings(config), f"{name}.yaml")
    return Outcome(name, len(texts), sum(len(text.reply) for text in texts.values()), 0, metrics, decoder_file, None)
