"""What a sweep is after: figures to make the most of, and figures to keep within limits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from outrider.platform.core.errors import InputError, unknown_name_error
from outrider.tuning.bench.summary import METRICS, is_minimized, signed_value
from outrider.tuning.results.schema import Trial

MetricValues = Mapping[str, float]


@dataclass(frozen=True)
class Objectives:
    names: list[str]  # the first chooses the winner
    constraints: dict[str, float]  # a ceiling on a cost, and a floor under anything else

    def __post_init__(self) -> None:
        if not self.names or len(set(self.names)) < len(self.names):
            raise InputError("objective must name at least one figure, and each only once.", key=("objective",))
        for name in self.metrics:
            if name not in METRICS:
                raise unknown_name_error("figure", name, METRICS)

    @property
    def metrics(self) -> list[str]:
        return [*self.names, *self.constraints]

    def signed_values(self, figures: MetricValues) -> list[float]:
        """More of each is better."""
        return [signed_value(figures, name) for name in self.names]

    def constraint_values(self, figures: MetricValues) -> dict[str, float]:
        """How far each constraint is overstepped. One that is met has zero or less."""
        return {name: signed_value(self.constraints, name) - signed_value(figures, name) for name in self.constraints}

    def violations(self, figures: MetricValues) -> list[str]:
        return [
            f"its {name} is {f'{figures[name]:.4g}' if name in figures else 'unknown'}, "
            f"and must be at {'most' if is_minimized(name) else 'least'} {self.constraints[name]:g}"
            for name, excess in self.constraint_values(figures).items()
            if excess > 0
        ]

    def ranked(self, trials: Sequence[Trial]) -> list[Trial]:
        """The complete ones, best first. The infeasible come last, the nearest miss first."""

        def standing(trial: Trial) -> tuple[float, list[float]]:
            overs = self.constraint_values(trial.figures).items()
            miss = sum(excess / (abs(self.constraints[name]) or 1) for name, excess in overs if excess > 0)
            return -miss, self.signed_values(trial.figures)

        return sorted((trial for trial in trials if trial.state == "COMPLETE"), key=standing, reverse=True)

    def pareto_front(self, trials: Sequence[Trial]) -> list[Trial]:
        """The feasible trials that no other equals or betters in every objective."""
        front: list[tuple[Trial, list[float]]] = []
        for trial in self.ranked([trial for trial in trials if trial.feasible]):
            own = self.signed_values(trial.figures)
            if not any(all(a >= b for a, b in zip(other, own, strict=True)) for _, other in front):
                front.append((trial, own))
        return [trial for trial, _ in front]
