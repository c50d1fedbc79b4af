"""Which sublayers self-speculative decoding skips: those that give the least time for a token of the target's text."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.registry.method import find_method
from outrider.platform.backends.loader import load_model, plan_model
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from outrider.platform.core.model import Model
from outrider.platform.core.segments import OutputSpec, Segment
from outrider.platform.models.builder import check_self_drafting
from outrider.platform.profiling import machine
from outrider.platform.profiling.cost import CostKey, CostTable, cached_cost_table
from outrider.platform.sampling.sampler import force_token
from outrider.platform.settings.schema import Checked, option
from outrider.tuning.progress import ProgressCallback
from outrider.tuning.training.data import TrainingText
from outrider.tuning.training.tasks.calibration.spec import CalibrationResult, CalibrationSpec

_METHOD_DEFAULTS = find_method("self-speculative").configure({})
_CHUNK = 256
_SEEDS = 12  # sizes of set that are tried first, each of the sublayers that are missed least


@dataclass(frozen=True)
class Options(Checked):
    trials: int = option(100, "Sets that are tried, after each sublayer alone", low=1)
    tokens: int = option(512, "Of replies, that each set is scored on", low=2, high=1 << 16)
    draft_length: int = option(_METHOD_DEFAULTS.draft_length, "As the method has it", low=1, high=256)
    min_confidence: float = option(_METHOD_DEFAULTS.min_confidence, "Likewise", low=0, high=1)


class SkipSetScore(NamedTuple):
    speedup: float
    tokens_per_pass: float
    logprob: float  # the mean, of the target's tokens


class SkipSetEvaluator:
    """While a draft is right it reads the target's own tokens, so one pass judges a draft from every few of them."""

    def __init__(self, model: Model, cost: CostTable, texts: list[TrainingText], options: Options) -> None:
        """It writes the texts to the cache, as many as `options.tokens` and the cache allow."""
        self._model, self._cost, self._options = model, cost, options
        self._segments: list[Segment] = []
        self._replies: list[list[int]] = []
        free = 0
        for text in texts:
            room = min(
                options.tokens - sum(map(len, self._replies)), (model.num_kv_slots - free - text.prompt_length) // 2
            )
            if reply := text.reply[1 : 1 + max(0, min(room, _CHUNK))]:
                free = self._add(text.tokens[: text.prompt_length + len(reply)], reply, free)
        if not self._replies:
            raise InputError("No reply of two tokens or more fits the cache. Raise --max-tokens, or cache_tokens.")

    def __call__(self, sublayers: Collection[int]) -> SkipSetScore:
        view, options = self._model.without_sublayers(sublayers), self._options
        step = self._cost(1) * view.weight_bytes / self._model.weight_bytes
        tokens, rounds, seconds, logprobs = 0, 0, 0.0, []
        for segment, reply in zip(self._segments, self._replies, strict=True):
            [readout] = view.run([segment])
            logprobs += readout.logprobs
            guesses = [next(iter(row.items())) for row in readout.alternatives]
            for start in range(0, len(reply), options.draft_length):
                own = slice(start, start + options.draft_length)
                drafted, accepted = simulate_draft(guesses[own], reply[own], options.min_confidence)
                tokens, rounds = tokens + accepted + 1, rounds + 1
                seconds += drafted * step + self._cost(drafted + 1)
        return SkipSetScore(tokens * self._cost(1) / seconds, tokens / rounds, float(np.mean(logprobs)))

    def _add(self, tokens: list[int], reply: list[int], free: int) -> int:
        """A draft's rows see the true entries before its start, and then only each other."""
        true, scratch = np.split(np.arange(free, free + len(tokens) + len(reply), dtype=np.int32), [len(tokens)])
        for start in range(0, len(tokens), _CHUNK):
            own = range(start, min(start + _CHUNK, len(tokens)))
            self._model.run([Segment(tokens[start : own.stop], own, true[start : own.stop], true[:start])])
        rows = np.arange(len(reply))
        starts = (rows - rows % self._options.draft_length)[:, None]
        sees = np.hstack((rows < starts, (starts <= rows) & (rows <= rows[:, None])))
        want = OutputSpec(range(len(reply)), [force_token(token) for token in reply], num_logprobs=1)
        positions = range(len(tokens) - len(reply), len(tokens))
        self._segments.append(Segment(tokens[positions.start :], positions, scratch, true, want, sees))
        self._replies.append(reply)
        return free + len(true) + len(scratch)


def simulate_draft(guesses: list[tuple[int, float]], reply: list[int], min_confidence: float) -> tuple[int, int]:
    """How many are drafted and accepted. After a wrong guess, the confidences along the true text stand in."""
    unsure = (count for count, (_, logprob) in enumerate(guesses, 1) if math.exp(logprob) < min_confidence)
    drafted = next(unsure, len(guesses))
    return drafted, next((i for i in range(drafted) if guesses[i][0] != reply[i]), drafted)


def search(rehearse: SkipSetEvaluator, layers: int, trials: int, progress: ProgressCallback) -> list[int]:
    import optuna

    every, missed = range(2 * layers), {}
    for sublayer in every:
        missed[sublayer] = -rehearse({sublayer}).logprob
        progress("skipping each sublayer alone", len(missed), len(every))
    order = sorted(every, key=missed.__getitem__)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(seed=0, multivariate=True, n_startup_trials=1)
    study, scores = optuna.create_study(direction="maximize", sampler=sampler), dict[tuple[int, ...], float]()
    for size in sorted({math.ceil(layers * (seed + 1) / _SEEDS) for seed in range(_SEEDS)}):
        study.enqueue_trial({str(sublayer): sublayer in order[:size] for sublayer in every})
    for done in range(1, trials + 1):
        trial = study.ask()
        skipped = tuple(sublayer for sublayer in every if trial.suggest_categorical(str(sublayer), [False, True]))
        if skipped not in scores:
            scores[skipped] = rehearse(skipped).speedup
        study.tell(trial, scores[skipped])
        progress("searching for the set", done, trials)
    return list(max(scores, key=scores.__getitem__))


def _check(options: Options, config: DecoderConfig, target: Decoder) -> None:
    if config.draft:
        raise InputError("Training self-speculative uses no draft model. Leave it out.")
    check_self_drafting("self-speculative", config, target.checkpoint)
    if plan_model(target.checkpoint, config, "target").backend == "triton":
        raise InputError("The triton back end cannot skip sublayers. Use backend: torch.")


def _choose(
    options: Options, config: DecoderConfig, texts: list[TrainingText], out: Path, progress: ProgressCallback
) -> CalibrationResult:
    checkpoint = Checkpoint(config.model_source)
    model = load_model(checkpoint, plan := plan_model(checkpoint, config, "target"))
    cost = cached_cost_table(model, CostKey(machine.device_name(plan.device), checkpoint.identity))
    skipped = search(
        SkipSetEvaluator(model, cost, texts[1::2], options), checkpoint.num_layers, options.trials, progress
    )
    score = SkipSetEvaluator(model, cost, texts[::2], options)(skipped)
    settings = {
        "skip_attention": [sublayer // 2 for sublayer in skipped if sublayer % 2 == 0],
        "skip_mlp": [sublayer // 2 for sublayer in skipped if sublayer % 2],
        "draft_length": options.draft_length,
        "min_confidence": options.min_confidence,
    }
    metrics = {"skipped": len(skipped), "tokens_per_pass": score.tokens_per_pass, "predicted_speedup": score.speedup}
    return CalibrationResult({"method": "self-speculative", "options": settings}, metrics)


SPEC = CalibrationSpec(options=Options, check=_check, search=_choose)
