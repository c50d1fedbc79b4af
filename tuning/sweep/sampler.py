"""Which point to try next, and what it must reach on the first prompts to be run on the rest."""

import warnings
from bisect import insort
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import BaseTrial, FixedTrial, FrozenTrial, TrialState

from outrider.tuning.bench.summary import is_minimized
from outrider.tuning.method_config import MethodConfig
from outrider.tuning.sweep.config import SweepConfig
from outrider.tuning.sweep.space import default_params, grid, suggest

RungValues = dict[int, list[float]]  # after so many prompts: a merit for each objective

_HISTORY_SIZE = 64  # the sampler sees so many of the best trials, and as many of the latest, so its cost does not grow
_TPE_TRIES, _RANDOM_TRIES = 2, 20  # at a new point, before the next in order is taken
_PRUNER_STARTUP_TRIALS, _PRUNER_MARGIN = 5, 0.05  # complete trials; and how far under their median another may be


class Suggestion(NamedTuple):
    config: MethodConfig
    params: dict[str, object]
    distributions: dict[str, BaseDistribution]


class TrialSampler:
    """The sampler works on a study of its own, in memory. Only trials that have ended are ever stored."""

    def __init__(
        self, sweep: SweepConfig, ended: list[FrozenTrial], canonical: Callable[[MethodConfig], MethodConfig]
    ) -> None:
        """`canonical` gives setups that would run alike one form, so that only one of them is run."""
        self._sweep, self._canonical = sweep, canonical
        self._seen: set[str] = set()
        self._history: list[FrozenTrial] = []
        self._rungs: dict[int, list[list[float]]] = defaultdict(lambda: [[] for _ in sweep.objectives.names])
        self._completed_methods: set[str] = set()
        # A sampler's state is not stored, so with its first seed a resumed sweep would repeat its first points.
        seed, startup = sweep.settings.seed + len(ended), max(len(sweep.space) + 2, min(sweep.num_trials // 3, 20))
        self._sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=startup)
        self._random = optuna.samplers.RandomSampler(seed)
        self._study = self._new_study()
        for trial in ended:
            self.tell(trial)
        tried = {trial.params["method"] for trial in ended}
        self._defaults = [default_params(method, sweep.space) for method in sweep.space if method not in tried]
        self._grid = grid(sweep.space)

    def ask(self) -> Suggestion | None:
        """None once every point has been tried."""
        for trial in self._candidates():
            method_config = self._canonical(suggest(trial, self._sweep.space))
            if method_config.key not in self._seen:
                self._seen.add(method_config.key)
                return Suggestion(method_config, trial.params, trial.distributions)
        return None

    def tell(self, trial: FrozenTrial) -> None:
        self._seen.add(trial.user_attrs["key"])
        if trial.state == TrialState.FAIL:
            return
        if _is_feasible(trial):
            self._completed_methods.add(trial.params["method"])
            for count, merits in trial.user_attrs["rungs"].items():
                for column, merit in zip(self._rungs[int(count)], merits, strict=True):
                    insort(column, merit)
        self._history.append(trial)
        self._study.add_trial(trial)
        if len(self._study.get_trials(deepcopy=False)) > 8 * _HISTORY_SIZE or len(self._history) > 3 * _HISTORY_SIZE:
            self._history = (
                sorted(self._history[:-_HISTORY_SIZE], key=self._rank_key)[-_HISTORY_SIZE:]
                + self._history[-_HISTORY_SIZE:]
            )
            self._study = self._new_study()

    def prune_thresholds(self, method_config: MethodConfig) -> RungValues:
        """A trial that is under the bar in every objective is pruned. Each method first gets one whole trial."""
        if not self._sweep.settings.prune or method_config.method not in self._completed_methods:
            return {}
        enough = {count: columns for count, columns in self._rungs.items() if len(columns[0]) >= _PRUNER_STARTUP_TRIALS}
        medians = {count: [column[len(column) // 2] for column in columns] for count, columns in enough.items()}
        return {count: [median - _PRUNER_MARGIN * abs(median) for median in own] for count, own in medians.items()}

    def param_importances(self) -> dict[str, float]:
        """Of each parameter to the first objective, by PED-ANOVA, over the trials that the sampler remembers."""
        complete = self._study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        if len({trial.values[0] for trial in complete}) < _PRUNER_STARTUP_TRIALS:
            return {}
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that it takes a low target for good
            shares = optuna.importance.get_param_importances(self._study, target=lambda own: -self._rank_key(own)[1])
        return {name: float(share) for name, share in shares.items() if share > 0}

    def _candidates(self) -> Iterator[BaseTrial]:
        while self._defaults:
            yield from self._sampled(optuna.create_study(sampler=self._random), 1, self._defaults.pop(0))
        yield from self._sampled(self._study, _TPE_TRIES)
        yield from self._sampled(optuna.create_study(sampler=self._random), _RANDOM_TRIES)
        for params in self._grid:
            yield FixedTrial(params)

    def _sampled(self, study: optuna.Study, tries: int, fixed: dict[str, object] | None = None) -> Iterator[BaseTrial]:
        if fixed:
            study.enqueue_trial(fixed)
        for _ in range(tries):
            suggest(trial := study.ask(), self._sweep.space)
            study.tell(trial, state=TrialState.FAIL)  # which a sampler ignores. The outcome comes as a new trial
            yield FixedTrial(trial.params)

    def _new_study(self) -> optuna.Study:
        study = optuna.create_study(sampler=self._sampler, directions=directions(self._sweep))
        study.add_trials(self._history)
        return study

    def _rank_key(self, trial: FrozenTrial) -> tuple[bool, float]:
        return _is_feasible(trial), self._sweep.objectives.signed_values(trial.user_attrs["figures"])[0]


def directions(sweep: SweepConfig) -> list[Literal["minimize", "maximize"]]:
    return ["minimize" if is_minimized(name) else "maximize" for name in sweep.objectives.names]


def _is_feasible(trial: FrozenTrial) -> bool:
    return trial.state == TrialState.COMPLETE and not trial.user_attrs["breaches"]
