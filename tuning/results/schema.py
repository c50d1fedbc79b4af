"""What a bench or a sweep found: all that its report and its MLflow runs are made from."""

from dataclasses import dataclass, field
from typing import Any, Literal

from outrider.tuning.bench.comparison import Comparison
from outrider.tuning.bench.summary import SummaryRow

FORMAT_VERSION = 1

# measured: timed. replayed: priced from this machine's cost curves. predicted: from those of a profile.
TimingBasis = Literal["measured", "replayed", "predicted"]


@dataclass(frozen=True)
class Trial:
    number: int
    state: Literal["COMPLETE", "PRUNED", "FAIL"]
    method: str
    options: dict[str, Any]
    devices: int | dict[Any, Any]  # as in a decoder file
    figures: dict[str, float]  # as `SummaryRow.figures`. A pruned trial's are of the prompts that it got through
    basis: TimingBasis
    started: float  # on the wall clock
    seconds: float
    backend: str | None = None
    hardware: str | None = None
    error: str | None = None
    breaches: list[str] = field(default_factory=list)  # a sentence for each constraint that it does not meet

    @property
    def feasible(self) -> bool:
        return self.state == "COMPLETE" and not self.breaches


@dataclass(frozen=True)
class Results:
    id: str  # the same when a sweep is carried on
    name: str
    kind: Literal["bench", "sweep"]
    final: Comparison  # a bench's methods, or a sweep's finalists
    basis: TimingBasis = "measured"  # of `final`
    best: dict[str, Any] | None = None  # a decoder file's values. None in a sweep: nothing met the constraints
    by_concurrency: dict[int, list[SummaryRow]] = field(default_factory=dict)  # plain's row comes first in each
    advice: list[str] = field(default_factory=list)  # sentences, such as above what load speculation stops paying
    trials: list[Trial] = field(default_factory=list)
    objectives: list[str] = field(default_factory=list)  # names of figures. The first chooses `best`
    constraints: dict[str, float] = field(default_factory=dict)
    front: list[int] = field(default_factory=list)  # the numbers of the trials on the Pareto front
    importance: dict[str, float] = field(default_factory=dict)  # of each parameter, to the first objective
    vllm: dict[str, Any] | None = None  # a speculative_config, if the sweep was for vLLM and plain did not win
