"""Measures installed peers on a sweep's holdout, after the winner is chosen. A peer that fails costs only a note."""

import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from outrider.pipelines.decoder import Decoder
from outrider.platform.core.errors import InputError, OutriderError
from outrider.platform.text.tokenizer import Tokenizer
from outrider.tuning.bench import measure
from outrider.tuning.bench.measure import RepeatedOutputs, WorkloadRunner
from outrider.tuning.bench.peers import LOCATION_VARIABLES, check_peer, open_peer
from outrider.tuning.bench.peers.base import LOG_HEADING
from outrider.tuning.bench.peers.runners import check_peer_models, check_peer_workload, peer_config, run_peer
from outrider.tuning.bench.quality import QualityEvaluator
from outrider.tuning.bench.summary import summarize_method
from outrider.tuning.bench.workload import Workload
from outrider.tuning.evaluation.scoring import AnswerScorer
from outrider.tuning.method_config import BASELINE, MethodConfig, with_settings
from outrider.tuning.replay.profile import named_head
from outrider.tuning.results.schema import PeerResult, Trial
from outrider.tuning.sweep.config import SweepConfig
from outrider.tuning.sweep.finalist_names import settings_label, with_qualifier
from outrider.tuning.sweep.space import WEIGHTS, setting_choices

log = logging.getLogger(__name__)

_NO_TIME = "the time ran out. Give more --minutes"


class PeerRun(NamedTuple):
    """A peer, and the target weights that it loads."""

    peer: str
    settings: dict[str, Any]  # the decoder settings that name a GGUF file, or none for the sweep's own model

    def name_of(self, variant: str) -> str:
        return with_qualifier(variant, settings_label({"model": self.settings["model"]})) if self.settings else variant

    @property
    def name(self) -> str:
        return self.name_of(self.peer)


def plan_peer_runs(sweep: SweepConfig, decoder: Decoder) -> tuple[list[PeerRun], list[str]]:
    """The runs that are possible, and a note for each peer that cannot run. It loads no weights.

    llama.cpp's runs on the `quantized` GGUF files come first, since those need no conversion of the target.
    """
    if (names := sweep.settings.peers) is None:
        installed = [name for name, variable in LOCATION_VARIABLES.items() if os.environ.get(variable)]
        names = installed if sweep.settings.max_kl is not None else []
    if not names:
        return [], []
    files = [
        settings
        for settings in setting_choices(sweep.space, WEIGHTS)
        if "model" in settings and Decoder(with_settings(decoder.config, settings)).checkpoint.gguf_path
    ]
    runs, notes = list[PeerRun](), []
    for name in dict.fromkeys(names):
        try:
            if sweep.profile or sweep.decoder.placement == "ray":
                raise InputError("peers run on the sweep's own device, so not with a profile or `placement: ray`")
            check_peer(name)
            check_peer_models([name], decoder)
            check_peer_workload(
                Workload.build(decoder, sweep.holdout_prompts, sweep.params, sweep.load, sweep.settings.raw)
            )
        except InputError as error:
            notes.append(_skipped_note(name, str(error)))
            continue
        runs += [PeerRun(name, settings) for settings in files if name == "llama.cpp"] + [PeerRun(name, {})]
    return sorted(runs, key=lambda run: not run.settings), notes


def run_peers(
    runs: Sequence[PeerRun],
    measure_run: Callable[[PeerRun, float], list[PeerResult]],
    trials: Sequence[Trial],
    deadline: float,
) -> tuple[list[PeerResult], list[str]]:
    """Gives each run an equal share of the time that is left. Returns the results, and a note for each failure."""
    results, notes = [], []
    for index, run in enumerate(runs):
        if (now := time.monotonic()) >= deadline:
            notes.append(_skipped_note(run.name, _NO_TIME))
            continue
        try:
            measured = measure_run(run, now + (deadline - now) / (len(runs) - index))
        except Exception as error:  # another engine may fail in any way
            log.warning(_skipped_note(run.name, cause := measure.describe_error(error)))
            notes.append(_skipped_note(run.name, cause.partition(LOG_HEADING)[0]))
            continue
        divergence = _divergence_of_file(run, trials)
        results += [replace(result, row=replace(result.row, **divergence)) for result in measured]
    return results, notes


def measure_peer(
    run: PeerRun, sweep: SweepConfig, decoder: Decoder, workload: Workload, deadline: float | None
) -> list[PeerResult]:
    """Runs each of the peer's variants once on the workload, in turns with plain decoding on `decoder`."""
    draft = None if named_head(decoder) else decoder.draft_checkpoint
    with_draft = bool(draft and not decoder.tokenizer.vocab_differences(Tokenizer(draft)))
    config = replace(peer_config(decoder, workload.jobs, with_draft), deadline=deadline)
    if run.settings and (file := Decoder(with_settings(decoder.config, run.settings)).checkpoint.gguf_path):
        config = replace(config, model=file)
    with closing(open_peer(run.peer, config)) as peer:
        runners: dict[str, WorkloadRunner] = {BASELINE: partial(measure.run_workload, decoder, sweep.plain)}
        runners |= {variant: partial(run_peer, peer, variant) for variant in peer.variants}
        outputs = _run_until(deadline, runners, workload)
    count, scorer = len(outputs[BASELINE][0]), AnswerScorer.from_name(sweep.settings.scorer)
    evaluator = QualityEvaluator(workload.prompts[:count], scorer, decoder.tokenizer.decode)
    results = []
    for variant in peer.variants:
        row = summarize_method(run.name_of(variant), outputs[variant], outputs[BASELINE], (), evaluator, 1)
        if count < len(workload) or sweep.settings.lm_eval:  # the finalists' scores are then from other prompts
            row = row.without_score()
        results.append(PeerResult(run.name, row, count, peer.notes[variant]))
    return results


class _OutOfTimeError(OutriderError):
    """The deadline passed before a request was sent."""


def _run_until(
    deadline: float | None, runners: Mapping[str, WorkloadRunner], workload: Workload
) -> dict[str, RepeatedOutputs]:
    """The outputs for the prompts that every runner answered. No request starts after the deadline."""

    def run_in_time(runner: WorkloadRunner, part: Workload) -> measure.RunOutputs:
        if deadline is not None and time.monotonic() > deadline:
            raise _OutOfTimeError(_NO_TIME)
        return runner(part)

    outputs: dict[str, RepeatedOutputs] = {name: [[]] for name in runners}
    limited = {name: partial(run_in_time, runner) for name, runner in runners.items()}
    try:
        for turn in measure.run_turns(limited, workload, turn=1, repeat=0, repeats=1):
            for name, results in turn.items():
                outputs[name][0] += results
    except _OutOfTimeError:
        if not outputs[BASELINE][0]:
            raise
    return outputs


def _divergence_of_file(run: PeerRun, trials: Sequence[Trial]) -> dict[str, Any]:
    """The divergence that outrider measured for the run's GGUF file. It is empty if no trial ran that file alone."""
    for trial in trials:
        target = MethodConfig(trial.method, settings=trial.settings).target_settings
        if target == run.settings and "mean_kl" in trial.figures:
            return {name: trial.figures[name] for name in ("mean_kl", "changed_top_tokens")}
    return {}


def _skipped_note(name: str, cause: str) -> str:
    return f"The peer {name} was not measured: {cause.rstrip('. ')}."
