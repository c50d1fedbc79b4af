"""The six slots of the loop. A part is a dataclass of its options, copied afresh for each request."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, TypeVar, dataclass_transform

import numpy as np

from outrider.pipelines.diffusion.canvas import (
    Canvas,
    CanvasGeometry,
    DecodeWindow,
    DraftScoreRequest,
    Floats,
    Proposals,
    RowAttention,
)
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
    slot: ClassVar[str]  # the option that chooses it
    name: ClassVar[str]
    attention: ClassVar[AttentionKind | None] = None  # the only kind that it works under
    is_stateful: ClassVar[bool] = False  # whether it must be shown each round once, and nothing else
    reads_suffix: ClassVar[bool] = False  # whether it is shown proposals for the masks after the open blocks
    reads_probs: ClassVar[bool] = False  # which costs a copy of every mask's logits
    fitted_block_size: int | None = None  # the only one that it works with, once it is loaded
    geometry: CanvasGeometry

    @property
    def exact(self) -> bool:
        """Whether the tokens stay those of plain decoding."""
        return False

    def load(self, checkpoint: "Checkpoint") -> None:
        """Works out, once, what all requests share. It may refuse the model."""

    def begin(self) -> None:
        """Sets up what it keeps from round to round, once `geometry` is known."""

    def find_conflict(self, parts: "DiffusionParts") -> "DiffusionPart | None":
        """One of the other parts that it cannot work with."""
        return None


@dataclass_transform(field_specifiers=(option,))
def diffusion_part(name: str) -> Callable[[type[P]], type[P]]:
    def register(kind: type[P]) -> type[P]:
        kind.name = name
        declare(PARTS[kind.slot], name, dataclass(kind), f"{kind.slot} part")
        return kind

    return register


class BlockPolicy(DiffusionPart, ABC):
    slot = "blocks"
    spread: Literal["synchronous", "stale"] | None = None  # how its open blocks go over devices, if they can

    @abstractmethod
    def advance(self, canvas: Canvas) -> DecodeWindow:
        """The next round's frame, in which the canvas has a mask."""

    def revise(self, frame: DecodeWindow, canvas: Canvas, proposals: Proposals) -> DecodeWindow:
        """May narrow the frame, once its proposals are known."""
        return frame

    def make_window(self, *blocks: range, may_wait: frozenset[range] = frozenset()) -> DecodeWindow:
        return DecodeWindow(blocks, self.geometry.attention_end(blocks[-1][-1]), may_wait)


class RowPlan(NamedTuple):
    rows: range  # computed this round. The rest of the frame is read from the cache
    cached: range = range(0)  # those of them that a later round may read


class CachePolicy(DiffusionPart, ABC):
    slot = "cache"
    computes_suffix: ClassVar[bool] = True  # whether every round has logits for the masks after the open blocks

    @abstractmethod
    def plan_rows(self, canvas: Canvas, frame: DecodeWindow) -> RowPlan:
        """Its rows include every mask of the frame's open blocks."""


Resample = Callable[[Canvas, Proposals], Proposals]  # from their distributions, under the round's own noise
ScoreWithDraft = Callable[[DraftScoreRequest], LoopCoroutine[Floats]]  # asks the draft model


class Confidence(DiffusionPart, ABC):
    slot = "confidence"

    @abstractmethod
    def __call__(self, canvas: Canvas, proposals: Proposals) -> Floats:
        """What ranks the masks. Thresholds apply to the probability, whatever this is."""

    def refine(self, canvas: Canvas, proposals: Proposals, frame: DecodeWindow, redraw: Resample) -> Proposals:
        """May change a round's proposals before anything is committed."""
        return proposals


class Commit(DiffusionPart, ABC):
    slot = "commit"
    attention_layers: int = 0  # the last so many, whose mean attention it observes
    needs_draft: ClassVar[bool] = False

    @abstractmethod
    def __call__(self, canvas: Canvas, proposals: Proposals, confidence: Floats) -> Mask:
        """Which of one open block's proposals to keep. If none, the loop takes the best."""

    def observed_positions(self, frame: DecodeWindow) -> range:
        """Positions whose predictions it is to observe, filled or not, whenever their rows are computed."""
        return range(0)

    def observe(self, verdict: "BranchOutput") -> None:
        """Is shown the winning branch's pass, with those predictions among its proposals."""

    def query_draft_model(
        self, canvas: Canvas, proposals: Proposals, frame: DecodeWindow, score: ScoreWithDraft, redraw: Resample
    ) -> LoopCoroutine[None]:
        """May ask the draft model about a round's proposals, before it is called."""
        yield from ()


class EarlyStop(DiffusionPart):
    slot = "early_stop"
    reads_suffix = True

    def __call__(self, canvas: Canvas, proposals: Proposals) -> bool:
        """Whether to fill every mask now."""
        return False

    def find_conflict(self, parts: "DiffusionParts") -> DiffusionPart | None:
        return parts.cache if self.reads_suffix and not parts.cache.computes_suffix else None


class BranchOutput(NamedTuple):
    """What a pass made of one branch."""

    proposals: Proposals | None  # None if a branch with a better score was on the same device
    score: float | None = None
    attention_weights: RowAttention | None = None


BranchScorer = Callable[[Canvas, Proposals], float]


class BranchingPolicy(DiffusionPart):
    slot = "branching"
    max_branches: int = 1  # the most branches in a round
    sees_window: Literal["no", "open", "open and stored"] = "no"  # the rows that attend to all the open blocks

    def fork(
        self, anchor: Canvas, proposals: Proposals, frame: DecodeWindow, parts: "DiffusionParts"
    ) -> Sequence[Canvas]:
        """Further canvases for the next round, each with more filled than `anchor`, from the last round's proposals."""
        return ()

    def branch_scorer(self, branch: int, frame: DecodeWindow, parts: "DiffusionParts") -> BranchScorer | None:
        """What scores a branch, beside its denoiser. Only the best of each device's then sends its proposals back."""
        return None

    def select(
        self, branches: list[Canvas], verdicts: list[BranchOutput], frame: DecodeWindow, parts: "DiffusionParts"
    ) -> int:
        """The anchor is branch 0."""
        return best_branch([verdict.score for verdict in verdicts])


def best_branch(scores: Sequence[float | None], first: int = 0) -> int:
    """The best score's index. A tie goes to the earliest, but the anchor, which is `first` 0, comes last."""
    return max(range(len(scores)), key=lambda i: (scores[i] or 0, first + i > 0, -i))


@dataclass(frozen=True)
class DiffusionParts:
    blocks: BlockPolicy
    cache: CachePolicy
    confidence: Confidence
    commit: Commit
    branching: BranchingPolicy
    early_stop: EarlyStop

    def __iter__(self) -> Any:
        return iter(vars(self).values())

    def fill_masks(self, canvas: Canvas, proposals: Proposals, frame: DecodeWindow) -> Canvas:
        """One round's commits."""
        before = canvas
        for block in frame.blocks:
            own = proposals.masked_in(before, block)
            if len(own.positions):
                confidence = self.confidence(before, own)
                chosen = self.commit(before, own, confidence)
                if not chosen.any() and block not in frame.may_wait:
                    chosen = np.arange(len(chosen)) == confidence.argmax()
                canvas = canvas.fill(own.select(chosen))
        return canvas
