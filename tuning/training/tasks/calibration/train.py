"""The declaration of one thing to choose.

A whole choice: check, write the text, search, save.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from outrider.pipelines.decoder import Decoder
from outrider.platform.config import DecoderConfig, resolve_paths
from outrider.platform.core.errors import InputError
from outrider.platform.settings.schema import build
from outrider.tuning.output.names import CALIBRATION_FILES
from outrider.tuning.progress import ProgressCallback, no_progress
from outrider.tuning.training.data import TrainingText, append_text, read_texts
from outrider.tuning.training.experiment import Experiment
from outrider.tuning.training.features import FeatureExtractor
from outrider.tuning.training.folder import export, open_training_folder
from outrider.tuning.training.tasks.calibration import CALIBRATIONS
from outrider.tuning.training.train import TrainingResult, distinct_jobs, shared_settings


class CalibrationResult(NamedTuple):
    settings: dict[str, Any]  # of a decoder that uses it
    metrics: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class CalibrationSpec:
    options: type[Any]
    check: Callable[[Any, DecoderConfig, Decoder], None]  # refuses, before any text is written
    search: Callable[[Any, DecoderConfig, list[TrainingText], Path, ProgressCallback], CalibrationResult]


def train(experiment: Experiment, out: Path, progress: ProgressCallback = no_progress) -> TrainingResult:
    """`out` may be the folder of any training with the same model, prompts and sampling, whose text is then used."""
    name, out = experiment.kind, out.resolve()
    choice: CalibrationSpec = pkgutil.resolve_name(CALIBRATIONS[name])
    config = replace(experiment.decoder, **resolve_paths(shared_settings(experiment.decoder), Path()))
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
    with open_training_folder(out, fingerprints, source, exports=CALIBRATION_FILES[name], is_tracked=False) as output:
        out = output.folder
        texts = {key: text for key, text in read_texts(out / "text.jsonl").items() if key in jobs}
        unanswered = {key: job for key, job in jobs.items() if key not in texts}
        for example in FeatureExtractor(config, ()).generate(unanswered, target.tokenizer.eos_token_ids):
            append_text(out / "text.jsonl", example.text)
            texts[example.text.key] = example.text
            progress("writing the training text", len(texts), len(jobs))
        metrics: dict[str, float] = {}

        def choose(folder: Path) -> dict[str, Any]:
            chosen = choice.search(options, config, [texts[key] for key in sorted(texts)], folder, progress)
            metrics.update(chosen.metrics)
            return chosen.settings

        decoder_file = export(output, choose, shared_settings(config), f"{name}.yaml")
    return TrainingResult(
        name, len(texts), sum(len(text.reply) for text in texts.values()), 0, metrics, decoder_file, None
    )
