"""The results of a bench or a sweep, from which the report and the MLflow runs are made.

The field names are keys of results.json, so they cannot change without a new format version.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from outrider.tuning.bench.comparison import Comparison
from outrider.tuning.bench.summary import SummaryRow

FORMAT_VERSION = 1

# A time is measured on the real models, replayed with this machine's cost tables, or predicted with a profile's.
TimingBasis = Literal["measured", "replayed", "predicted"]


@dataclass(frozen=True)
class Trial:
    """One point of a sweep's search space, and its outcome."""

    number: int
    state: Literal["COMPLETE", "PRUNED", "FAIL"]
    method: str
    options: dict[str, Any]
    devices: int | dict[Any, Any]  # as in a decoder file
    figures: dict[str, float]  # as `SummaryRow.metrics`; for a pruned trial, over the prompts that it answered
    basis: TimingBasis
    started: float  # Unix time
    seconds: float
    backend: str | None = None
    hardware: str | None = None
    error: str | None = None
    breaches: list[str] = field(default_factory=list)  # a sentence for each constraint that the trial violates
    settings: dict[str, Any] = field(default_factory=dict)  # the decoder settings that the trial changes

    @property
    def feasible(self) -> bool:
        return self.state == "COMPLETE" and not self.breaches


@dataclass(frozen=True)
class Ceiling:
    """The speed-up over plain decoding that a perfect drafter with no cost reaches in a replay."""

    speedup: float
    draft_length: int  # the length that was fastest


@dataclass(frozen=True)
class PeerResult:
    """One variant of a peer on a sweep's holdout. It is measured after the finalists, and cannot win."""

    peer: str  # the peer and its weights, such as "llama.cpp (model-Q4_0.gguf)", which its variants share
    # The speed-up is over plain decoding in the same turns. `mean_kl` and `changed_top_tokens` are outrider's figures
    # for the same GGUF file, and are not measured in the peer.
    row: SummaryRow
    prompts: int  # the holdout prompts that it answered in its time
    settings: str  # the peer's version and settings


@dataclass(frozen=True)
class Results:
    """Everything that a bench or a sweep found."""

    id: str  # stays the same when a sweep is resumed
    name: str
    kind: Literal["bench", "sweep"]
    final: Comparison  # a bench's methods, or a sweep's finalists
    basis: TimingBasis = "measured"  # of the times in `final`
    best: dict[str, Any] | None = None  # the values of a decoder file; None if nothing met a sweep's constraints
    # The baseline's row comes first in each list.
    by_concurrency: dict[int, list[SummaryRow]] = field(default_factory=dict)
    advice: list[str] = field(default_factory=list)  # sentences, such as up to what concurrency the winner is faster
    trials: list[Trial] = field(default_factory=list)
    objectives: list[str] = field(default_factory=list)  # names of metrics; the first chooses `best`
    constraints: dict[str, float] = field(default_factory=dict)
    front: list[int] = field(default_factory=list)  # the numbers of the trials on the Pareto front
    importance: dict[str, float] = field(default_factory=dict)  # of each parameter, for the first objective
    vllm: dict[str, Any] | None = None  # a speculative_config, if the sweep was for vLLM and plain did not win
    ceiling: Ceiling | None = None  # None unless the sweep could be replayed
    peers: list[PeerResult] = field(default_factory=list)  # a sweep's; a bench has its peers among `final.rows`
