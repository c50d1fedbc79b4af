"""Runs a sweep that has no sweep file: makes its plan or reads it back, and ends within a time limit."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.diffusion.plan import canvas_values
from outrider.platform.core.errors import InputError
from outrider.platform.prompts import BUILT_IN, PromptFile, read_prompt_file
from outrider.tuning.method_config import BASELINE, with_settings
from outrider.tuning.output import OutputFolder, input_files, open_output
from outrider.tuning.output.names import DRAFTER, PLAN
from outrider.tuning.planning import drafter_training
from outrider.tuning.planning.candidates import choose_methods
from outrider.tuning.planning.known_drafters import known_drafter
from outrider.tuning.planning.plan import TRAINING_SHARE, Planner, SweepPlan
from outrider.tuning.planning.speed import measure_speed
from outrider.tuning.progress import ProgressCallback, no_progress
from outrider.tuning.results import files, saving
from outrider.tuning.results.schema import Results
from outrider.tuning.sweep.config import SweepConfig, read_sweep
from outrider.tuning.sweep.pool import has_cluster
from outrider.tuning.sweep.run import check_sweep, open_decoder, run_sweep
from outrider.tuning.sweep.study import stored_fingerprint

log = logging.getLogger(__name__)

DEFAULT_MINUTES = 10.0
_MAX_MINUTES = 7 * 24 * 60
_SAMPLE_PROMPTS = 64
_SAVING_S = 15  # for the report and MLflow


def plan_and_run_sweep(
    given: Mapping[str, Any],
    decoder_layers: Sequence[Mapping[str, Any]],
    address: str,
    write_report: files.WriteReport,
    progress: ProgressCallback = no_progress,
    inputs: Sequence[Path] = (),
    started: float | None = None,
) -> tuple[Results, saving.ResultDestination]:
    """`given` holds keys of a sweep file. Its `minutes` count from `started`, a time of `time.monotonic`."""
    given, started = dict(given), started or time.monotonic()
    if not 0 < (minutes := given.pop("minutes", DEFAULT_MINUTES)) <= _MAX_MINUTES:
        raise InputError(f"--minutes must be above 0 and at most {_MAX_MINUTES:,}, not {minutes:g}.")
    file_options = {name: given[name] for name in ("column", "encoding", "raw", "skip_bad_rows") if name in given}
    file = read_prompt_file(given.get("prompts", BUILT_IN), **file_options)
    options = {name: value for layer in decoder_layers for name, value in layer.get("options", {}).items()}
    sample = _plain_sweep(given, decoder_layers, options, file)
    decoder, config = open_decoder(sample), sample.decoder
    inputs = [*inputs, *input_files(config, *(given.get(name) for name in ("prompts", "trace_text", "profile")))]
    if not config.draft and (drafter := known_drafter(config.model)):
        log.info("A known drafter for this model may be faster. To try it, add --draft %s and a new --out.", drafter)

    check_folder = partial(saving.check_sweep_folder, extra_files=[PLAN], inputs=inputs, tracking=given.get("tracking"))
    with _without_logs():
        checked = sample.for_model(decoder)
        # The user's methods and options are checked before the target is loaded and timed.
        methods = {} if given.get("engine") == "vllm" else {"methods": choose_methods(decoder, config)}
        unplanned = read_sweep(None, methods | given | {"limit": sample.settings.limit}, *decoder_layers, file=file)
        check_sweep(unplanned.for_model(decoder), decoder)
    with open_output(address, check_folder) as out:
        deadline = started + _download_seconds(sample) + 60 * minutes
        if not (plan := _stored_plan(out)):
            progress("timing the model", 0, 1)
            planner = _planner(sample, checked, decoder, options)
            if reason := drafter_training.reason_not_to_train(unplanned, decoder, out.is_remote):
                log.info("No drafter is trained: %s.", reason)
            plan = planner.plan(max(0, deadline - _SAVING_S - time.monotonic()), given, may_train=not reason)
            if not reason and not plan.training_texts:
                log.info("No drafter is trained: that needs more --minutes.")
        sweep = read_sweep(None, _merged(plan.settings, given), *decoder_layers, file=file)
        with _without_logs():
            check_sweep(sweep.for_model(decoder), decoder)
        with out.replacing(keep_previous=False) as staged:
            plan.write(staged / PLAN)
    log.info("Searching %s, with %s.", ", ".join(sweep.space), sweep.load)
    rows = sweep.unchecked_file.prompts if sweep.unchecked_file else []

    def train_drafter(sweep: SweepConfig, out: OutputFolder) -> Path | None:
        prompts = drafter_training.training_prompts(sweep, rows, decoder, plan.training_texts)
        folder, seconds = out.folder / DRAFTER, TRAINING_SHARE * (deadline - time.monotonic())
        return folder if drafter_training.train_drafter(sweep, decoder, prompts, folder, seconds, progress) else None

    trainer = train_drafter if plan.training_texts else None
    outcome = run_sweep(sweep, address, write_report, progress, inputs, deadline - _SAVING_S, trainer, plan.notes)
    if (late_s := time.monotonic() - deadline) > 0:
        log.warning("The sweep took %.0f s longer than --minutes, which was too short for this model here.", late_s)
    return outcome


def _plain_sweep(
    given: Mapping[str, Any], layers: Sequence[Mapping[str, Any]], options: Mapping[str, Any], file: PromptFile
) -> SweepConfig:
    """A sweep of plain decoding over a sample of the log, which checks the user's settings before the plan is made."""
    settings = {name: value for name, value in given.items() if name != "engine"}
    settings |= {"methods": [BASELINE], "limit": min(_SAMPLE_PROMPTS, given.get("limit", _SAMPLE_PROMPTS))}
    layers = [{name: value for name, value in layer.items() if name != "options"} for layer in layers]
    with _without_logs():
        return read_sweep(None, settings, *layers, {"options": canvas_values(options)}, file=file)


@contextmanager
def _without_logs() -> Iterator[None]:
    """Hides the messages of an early check, which the sweep itself repeats."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def _download_seconds(sweep: SweepConfig) -> float:
    """Downloads the weights that this machine will load, and returns the time that took."""
    started = time.monotonic()
    if not has_cluster() and not sweep.profile:
        Decoder(sweep.decoder).check_weights(with_draft=bool(sweep.decoder.draft))
        for name in sweep.settings.quantized:
            Decoder(with_settings(sweep.decoder, {"model": name})).check_weights(with_draft=False)
    return time.monotonic() - started


def _stored_plan(out: OutputFolder) -> SweepPlan | None:
    """The folder's plan, if any work was done under it. A new plan would choose other prompts, and lose that work."""
    has_trials = bool(stored_fingerprint(out))
    if (path := out.folder / PLAN).exists():
        return SweepPlan.read(path) if has_trials or (out.folder / DRAFTER).exists() else None
    if has_trials:
        fix = "Name the sweep file that they came from, restore the plan, or give another --out."
        raise InputError(f"{out.address} has trials and no {PLAN}. {fix}")
    return None


def _planner(sample: SweepConfig, checked: SweepConfig, decoder: Decoder, options: Mapping[str, Any]) -> Planner:
    assert sample.unchecked_file
    prompts = checked.search_prompts + checked.holdout_prompts
    jobs = [decoder.make_job(prompt, sample.params, sample.settings.raw) for prompt in prompts]
    config = replace(sample.decoder, placement="ray") if has_cluster() else sample.decoder
    if sample.profile:  # the profile's machine may have devices that this machine lacks
        config = replace(config.on_one_device(), device="auto", backend="auto", threads=None)
    speed = measure_speed(config, max(jobs, key=lambda job: len(job[0])))
    return Planner(sample, sample.unchecked_file.prompts, jobs, decoder, options, speed)


def _merged(planned: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The user's settings override the plan's. A load that the user gave replaces the planned load as a whole."""
    load_keys = {"concurrency", "rate", "arrivals"}
    kept = {name: value for name, value in planned.items() if name not in load_keys or not load_keys & given.keys()}
    return {**kept, **given, "sampling": planned.get("sampling", {}) | given.get("sampling", {})}
