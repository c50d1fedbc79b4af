"""The six kinds of part that the diffusion loop calls. Each fills one slot: the option by which a method chooses it.

A part is a dataclass of its options, and each request gets its own copy.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, TypeVar, dataclass_transform

import numpy as np

from outrider.pipelines.diffusion.canvas import Canvas, CanvasGeometry, DecodeWindow, Floats, Proposals, RowAttention
from outrider.pipelines.engine.actions import LoopCoroutine
from outrider.pipelines.registry.plugins import declare
from outrider.platform.core.segments import Mask
from outrider.platform.models.diffusion.spec import AttentionKind
from outrider.platform.settings.schema import option

if TYPE_CHECKING:
    from outrider.platform.checkpoints.checkpoint import Checkpoint

P = TypeVar("P", bound="DiffusionPart")

PARTS: dict[str, dict[str, type["DiffusionPart"]]] = defaultdict(dict)  # by slot, then by name


class DiffusionPart:
    """The base of every part: what the part requires, and the hooks through which it is set up."""

    slot: ClassVar[str]  # the option that chooses the part
    name: ClassVar[str]
    attention: ClassVar[AttentionKind | None] = None  # the only kind of attention that the part works under
    is_stateful: ClassVar[bool] = False  # whether the part must see every round exactly once
    reads_suffix: ClassVar[bool] = False  # whether it needs proposals for the masks after the open blocks
    reads_probs: ClassVar[bool] = False  # whether it needs `Proposals.probs`, a copy of every mask's logits
    fitted_block_size: int | None = None  # the only block size that the part works with, as `load` found
    geometry: CanvasGeometry

    @property
    def exact(self) -> bool:
        """Whether the tokens stay those of plain decoding."""
        return False

    def load(self, checkpoint: "Checkpoint") -> None:
        """Prepares what all requests share. Raises InputError if the part cannot work with this model."""

    def begin(self) -> None:
        """Sets up one request's state, once `geometry` is known."""

    def find_conflict(self, parts: "DiffusionParts") -> "DiffusionPart | None":
        """A part among `parts` that this part cannot be combined with, if there is one."""
        return None


def fraction(default: float | None, help: str, search: Sequence[Any] = ()) -> Any:
    """An option that lies between 0 and 1, such as a probability or a share."""
    return option(default, help, low=0, high=1, search=search)


@dataclass_transform(field_specifiers=(option, fraction))
def diffusion_part(name: str) -> Callable[[type[P]], type[P]]:
    """Makes a class a dataclass, and registers it under `name` for its slot."""

    def register(kind: type[P]) -> type[P]:
        kind.name = name
        declare(PARTS[kind.slot], name, dataclass(kind), f"{kind.slot} part")
        return kind

    return register


class BlockPolicy(DiffusionPart, ABC):
    """Decides which masks are open in each round."""

    slot = "blocks"
    shows_suffix: ClassVar[bool] = True  # whether the model is shown all the masks after the open blocks
    spread: Literal["synchronous", "stale"] | None = None  # how open blocks share devices, if they can

    @abstractmethod
    def advance(self, canvas: Canvas) -> DecodeWindow:
        """The next round's window, which must contain a mask."""

    def revise(self, window: DecodeWindow, canvas: Canvas, proposals: Proposals) -> DecodeWindow:
        """May narrow the window, once the round's proposals are known."""
        return window

    def find_conflict(self, parts: "DiffusionParts") -> DiffusionPart | None:
        return parts.early_stop if parts.early_stop.reads_suffix and not self.shows_suffix else None

    def make_window(self, *blocks: range, may_wait: frozenset[range] = frozenset()) -> DecodeWindow:
        return DecodeWindow(blocks, self.geometry.attention_end(blocks[-1][-1]), may_wait)


class RowPlan(NamedTuple):
    """The positions that a round computes, and which of their keys and values it stores."""

    rows: range  # the positions computed in this round. The rest of the input is read from the cache
    cached: range = range(0)  # the rows that a later round may read


class CachePolicy(DiffusionPart, ABC):
    """Decides which rows a round computes, and which it reads from the KV cache."""

    slot = "cache"
    computes_suffix: ClassVar[bool] = True  # whether every round has logits for the masks after the open blocks

    @abstractmethod
    def plan_rows(self, canvas: Canvas, window: DecodeWindow) -> RowPlan:
        """The rows must include every mask of the open blocks."""


class DraftScoreRequest(NamedTuple):
    """Asks the causal draft model for the logits that predict each of `tokens` from `start` on."""

    tokens: list[int]
    start: int
    cache_namespace: str = "causal"


Resample = Callable[[Canvas, Proposals], Proposals]  # samples again from `probs`, under the round's noise
ScoreWithDraft = Callable[[DraftScoreRequest], LoopCoroutine[Floats]]  # asks the draft model


class Confidence(DiffusionPart, ABC):
    """Ranks the open masks."""

    slot = "confidence"

    @abstractmethod
    def __call__(self, canvas: Canvas, proposals: Proposals) -> Floats:
        """A score for each proposal; higher goes first. Thresholds apply to the probability, and not to this score."""

    def refine(self, canvas: Canvas, proposals: Proposals, window: DecodeWindow, resample: Resample) -> Proposals:
        """May change a round's proposals before anything is committed."""
        return proposals


class Commit(DiffusionPart, ABC):
    """Decides which proposals a round keeps."""

    slot = "commit"
    attention_layers: int = 0  # `observe` gets the mean attention weights of this many last layers
    needs_draft: ClassVar[bool] = False

    @abstractmethod
    def __call__(self, canvas: Canvas, proposals: Proposals, confidence: Floats) -> Mask:
        """Which of one open block's proposals to keep. If none is kept, the loop takes the most confident."""

    def observed_positions(self, window: DecodeWindow) -> range:
        """The positions, filled or not, whose proposals `observe` gets whenever their rows are computed."""
        return range(0)

    def observe(self, output: "BranchOutput") -> None:
        """Receives the winning branch's output, which includes proposals for `observed_positions`."""

    def query_draft_model(
        self, canvas: Canvas, proposals: Proposals, window: DecodeWindow, score: ScoreWithDraft, resample: Resample
    ) -> LoopCoroutine[None]:
        """May ask the draft model about a round's proposals, before the rule is called."""
        yield from ()


class EarlyStop(DiffusionPart):
    """Decides when to fill all the remaining masks at once."""

    slot = "early_stop"
    reads_suffix = True

    def __call__(self, canvas: Canvas, proposals: Proposals) -> bool:
        """Whether to fill every mask now."""
        return False

    def find_conflict(self, parts: "DiffusionParts") -> DiffusionPart | None:
        return parts.cache if self.reads_suffix and not parts.cache.computes_suffix else None


class BranchOutput(NamedTuple):
    """The result of a forward pass over one branch, or over some of its blocks."""

    proposals: Proposals | None  # None if a branch with a better score was on the same device
    score: float | None = None
    attention_weights: RowAttention | None = None


BranchScorer = Callable[[Canvas, Proposals], float]


class BranchingPolicy(DiffusionPart):
    """Forks canvases that share a round with the anchor (the canvas of the ordinary commit), and picks the winner."""

    slot = "branching"
    max_branches: int = 1  # the most branches in a round
    sees_window: Literal["no", "open", "open and stored"] = "no"  # which rows attend to all the open blocks

    def fork(self, anchor: Canvas, proposals: Proposals, window: DecodeWindow, parts: "DiffusionParts") -> list[Canvas]:
        """Further canvases for the next round. Each fills more masks than `anchor`, from `proposals`."""
        return []

    def branch_scorer(self, branch: int, window: DecodeWindow, parts: "DiffusionParts") -> BranchScorer | None:
        """A function that scores the branch on its device, which then returns only its best branch's proposals."""
        return None

    def select(
        self, branches: list[Canvas], outputs: list[BranchOutput], window: DecodeWindow, parts: "DiffusionParts"
    ) -> int:
        """The index of the winning branch. The anchor is branch 0."""
        return best_branch([output.score for output in outputs])


def best_branch(scores: Sequence[float | None], first: int = 0) -> int:
    """The index of the best score. A tie goes to the earliest fork. `first` is the first score's branch."""
    return max(range(len(scores)), key=lambda i: (scores[i] or 0, first + i > 0, -i))


@dataclass(frozen=True)
class DiffusionParts:
    """One part for each slot."""

    blocks: BlockPolicy
    cache: CachePolicy
    confidence: Confidence
    commit: Commit
    branching: BranchingPolicy
    early_stop: EarlyStop

    def __iter__(self) -> Any:
        return iter(vars(self).values())

    def fill_masks(self, canvas: Canvas, proposals: Proposals, window: DecodeWindow) -> Canvas:
        """The canvas after one round's commits."""
        before = canvas
        for block in window.blocks:
            own = proposals.masked_in(before, block)
            if len(own.positions):
                confidence = self.confidence(before, own)
                chosen = self.commit(before, own, confidence)
                if not chosen.any() and block not in window.may_wait:
                    chosen = np.arange(len(chosen)) == confidence.argmax()
                canvas = canvas.fill(own.select(chosen))
        return canvas
