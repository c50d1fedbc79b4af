"""A whole sweep: search on some prompts, then measure the finalists again on the others."""

import json
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from outrider.actors.placement import open_placement
from outrider.pipelines.decoder import Decoder
from outrider.pipelines.layout import device_count
from outrider.platform.config import DecoderConfig
from outrider.platform.errors import InputError, OutriderError
from outrider.platform.files import write_atomically
from outrider.platform.models.revisions import pin_revisions
from outrider.platform.plugins import Plugin
from outrider.tuning import saved, vllm
from outrider.tuning.bench import check_setups
from outrider.tuning.jobs import upload_of
from outrider.tuning.keeping import Keeper, WriteReport, check_sweep_folder, gets_text, keeping, save_results
from outrider.tuning.measure import BASELINE, Progress, Setup, no_progress
from outrider.tuning.output import Output, open_output
from outrider.tuning.output.names import BEST, RESULTS, VLLM, plugin_copy
from outrider.tuning.results import Results
from outrider.tuning.sweep.advice import advice, tie_note
from outrider.tuning.sweep.dispatch import Dispatcher
from outrider.tuning.sweep.file import Sweep
from outrider.tuning.sweep.finalists import choose_finalists
from outrider.tuning.sweep.finals import Final
from outrider.tuning.sweep.identity import as_begun, identity
from outrider.tuning.sweep.pool import Seat, take_seats
from outrider.tuning.sweep.search import Search
from outrider.tuning.sweep.space import device_choices, fixed_setups
from outrider.tuning.sweep.study import Study, stored_identity
from outrider.tuning.workload import Workload

log = logging.getLogger(__name__)


def tune(
    sweep: Sweep, address: str, write_report: WriteReport, progress: Progress = no_progress, inputs: Sequence[Path] = ()
) -> tuple[Results, Keeper]:
    """If nothing meets the constraints, the results have no `best`, and there is no best.yaml.

    `inputs` are the files that the sweep was read from, which its results may not replace.
    """
    decoder, settings = open_decoder(sweep), sweep.settings
    check(sweep := sweep.for_model(decoder), decoder)
    sweep = replace(sweep, decoder=pin_revisions(sweep.decoder))  # for the workers, and for best.yaml
    more = [plugin_copy(plugin.digest) for plugin in sweep.decoder.plugins] + [VLLM] * (settings.engine == "vllm")
    with open_output(address, partial(check_sweep_folder, more=more, inputs=inputs, tracking=settings.tracking)) as out:
        log.info("Results go to %s", out.address)
        sweep = as_begun(sweep, stored_identity(out))
        study = Study(sweep, identity(sweep, decoder), out)
        with keeping(out, sweep.name, study.id, settings.tracking, settings.log_text) as keeper:
            keeper.tracker.catch_up(study.trials)
            search = Search(sweep, study.stored, partial(_on_needed_devices, decoder))
            try:
                results, best = _search_and_conclude(sweep, search, study, keeper, progress)
            except BaseException:
                with suppress(OutriderError):  # the study has every trial, and the first error is the one to show
                    _save_trials_so_far(study, out, settings.log_text)
                raise
            files = save_results(out, results, write_report, settings.log_text, partial(_write_best, results, best))
            keeper.tracker.conclude(results, write_report, files)
    return results, keeper


def _search_and_conclude(
    sweep: Sweep, search: Search, study: Study, keeper: Keeper, progress: Progress
) -> tuple[Results, DecoderConfig | None]:
    # The placement closes first, which ends any call that a thread is waiting for.
    with ThreadPoolExecutor(1024) as threads, open_placement("ray") as placement:
        seats = take_seats(placement, sweep, most=max(1, sweep.trials - len(study.trials)))
        dispatcher = Dispatcher(sweep, search, study, seats, threads)
        try:
            dispatcher.run(keeper.tracker.trial, progress)
        except BaseException:
            for seat in seats:
                seat.abandoned = True
            raise
        for seat in dispatcher.idle[1:]:
            seat.vacate()
        return _conclude(sweep, search, study, dispatcher.idle[0], progress)


def _save_trials_so_far(study: Study, out: Output, log_text: bool) -> None:
    """Writes trials.parquet for a sweep that did not finish, unless that file belongs to earlier, complete results."""
    if study.trials and not (out.folder / RESULTS).exists():
        trials = study.trials if gets_text(out, log_text) else list(map(saved.trial_without_text, study.trials))
        with out.replacing(keep_previous=False) as staged:
            saved.write_trials(trials, staged)


def open_decoder(sweep: Sweep) -> Decoder:
    """The sweep's decoder, with no weights loaded. Its devices may be on other nodes, so they are not checked."""
    return Decoder(replace(sweep.decoder, placement="ray"))


def check(sweep: Sweep, decoder: Decoder) -> None:
    """Refuses all that can be refused before Ray starts."""
    for prompts in (sweep.search_prompts, sweep.final_prompts):
        Workload.of(decoder, prompts, sweep.params, sweep.load, sweep.settings.raw)
    if decoder.checkpoint.denoising and "auto" in sweep.space:
        raise InputError("For a diffusion model auto is plain, with nothing to tune. Put fast-dllm or lopa in methods.")
    check_setups(decoder, fixed_setups(sweep.space))
    if sweep.profile:
        sweep.profile.check(decoder)
        if not all(isinstance(own, int) for own in (sweep.decoder.devices, *device_choices(sweep.space))):
            raise InputError("A profile prices whole devices. Give devices as numbers.")
        if sweep.decoder.tensor_parallel > 1:
            raise InputError("A profile times one device, and cannot predict tensor_parallel. Drop one of the two.")


def _on_needed_devices(decoder: Decoder, setup: Setup) -> Setup:
    """A method cannot use more devices than it has roles for."""
    with suppress(InputError):  # which its trial will record
        if isinstance(setup.devices, int):
            return replace(setup, devices=device_count(decoder.check(setup.of(decoder.config))))
    return setup


def _conclude(
    sweep: Sweep, search: Search, study: Study, seat: Seat, progress: Progress
) -> tuple[Results, DecoderConfig | None]:
    finalists, done = choose_finalists(study.trials, sweep), len(study.trials)
    progress("measuring the finalists", done, done)
    final: Final = seat.call("final", finalists)
    winner, best, steps = final.comparison.winner.method, final.best, {}
    others = [name for name in (winner, *finalists) if name != BASELINE and name not in final.comparison.faults]
    if others and not finalists[others[0]].is_guided:  # which pays in score, at any load
        progress(f"finding the load at which {others[0]} stops paying", done, done)
        try:
            rows = [row for row in final.comparison.rows if row.method in (BASELINE, others[0])]
            steps = seat.call("ladder", finalists[others[0]], rows if sweep.load.is_lone else None)
        except OutriderError as error:  # such as a batch that does not fit, which the user's own load may never reach
            log.warning("Higher loads could not be measured: %s", error)
    for_vllm = (
        best
        and sweep.settings.engine == "vllm"
        and vllm.speculative_config(best.method, best.options, best.draft, best.draft_revision)
    )
    results = Results(
        id=study.id,
        name=sweep.name,
        kind="sweep",
        final=final.comparison,
        basis=sweep.basis,
        best=best.values() if best else None,
        by_concurrency=steps,
        advice=advice(sweep, final, steps),
        trials=study.trials,
        objectives=sweep.goal.objectives,
        constraints=sweep.goal.constraints,
        front=[trial.number for trial in sweep.goal.front(study.trials)],
        importance=search.importance(),
        vllm=for_vllm or None,
    )
    return results, best


def _write_best(results: Results, best: DecoderConfig | None, folder: Path) -> None:
    if best:
        best = replace(best, plugins=tuple(_copied(plugin, folder) for plugin in best.plugins))
        best.write(folder / BEST, notes=[*results.advice, *tie_note(results.final)], in_full=not upload_of(Path.cwd()))
    if results.vllm:
        values = {"version": 1, "basis": "predicted", "speculative_config": results.vllm}
        write_atomically(folder / VLLM, json.dumps(values))


def _copied(plugin: Plugin, folder: Path) -> Plugin:
    """A copy beside best.yaml, which then runs the code that was tuned, wherever the folder goes."""
    write_atomically(folder / (name := plugin_copy(plugin.digest)), plugin.source)
    return replace(plugin, path=name)
