"""Draft & Verify: the target drafts for itself with some sublayers skipped, and stops when its confidence is low."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from outrider.pipelines.registry.requirements import Requirements
from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.drafter import DrafterContext, History, Needs, Sync
from outrider.pipelines.speculative.drafters.self_draft import SelfDraftExpander
from outrider.pipelines.speculative.drafters.tree_drafter import Growth, TreeDrafter
from outrider.pipelines.speculative.tree import Node, Tree
from outrider.pipelines.speculative.trees.chain import ChainOptions, grow_chain
from outrider.platform.core.capabilities import Capability
from outrider.platform.core.errors import InputError
from outrider.platform.settings.schema import Checked, option

if TYPE_CHECKING:
    from outrider.platform.checkpoints.checkpoint import Checkpoint

_MEMORY, _STEP = 0.5, 0.001  # the authors' smoothing of the acceptance rate, and the threshold's step in a round


@dataclass(frozen=True)
class Options(Checked):
    """The options of `self-speculative`."""

    skip_attention: Sequence[int] | None = option(
        None,
        "The layers, counted from 0, whose attention is skipped. If neither list is set, every fourth layer from "
        "layer 1 is skipped whole",
    )
    skip_mlp: Sequence[int] | None = option(
        None,
        "The layers, counted from 0, whose MLP is skipped. `outrider train self-speculative` searches for both lists",
    )
    draft_length: int = option(8, "The most tokens drafted in a round", low=1, high=256, search=(1, 12))
    min_confidence: float = option(
        0.8, "The confidence below which a chain ends, at the start of a reply", low=0, high=1, search=(0.2, 0.9)
    )
    target_acceptance: float = option(0.9, "Below this acceptance rate, the confidence threshold rises", low=0, high=1)

    def sublayers(self, layers: int) -> set[int]:
        """The sublayers to skip. Layer n's attention is sublayer 2n, and its MLP is 2n + 1."""
        if self.skip_attention is None and self.skip_mlp is None:
            return {2 * layer + part for layer in range(1, layers - 1, 4) for part in (0, 1)}
        return {2 * layer for layer in self.skip_attention or ()} | {2 * layer + 1 for layer in self.skip_mlp or ()}


@dataclass
class ExitThreshold:
    """One request's confidence threshold, which rises while too few of its draft tokens are accepted."""

    threshold: float
    acceptance: float = 0.0
    drafted: Sequence[int] = ()  # the tokens drafted in the last round

    def learn(self, committed: list[int], options: Options) -> None:
        if not self.drafted:
            return
        accepted = sum(ours == theirs for ours, theirs in zip(self.drafted, committed[:-1], strict=False))
        self.acceptance = _MEMORY * self.acceptance + (1 - _MEMORY) * accepted / len(self.drafted)
        if self.acceptance < options.target_acceptance:
            self.threshold = min(1.0, self.threshold + _STEP)
        elif len(self.drafted) < options.draft_length:
            self.threshold -= _STEP


class SelfSpeculativeDrafter(TreeDrafter):
    """Drafts a chain with the target less the skipped sublayers, up to each request's own exit threshold."""

    def __init__(self, options: Options, context: DrafterContext) -> None:
        assert context.target and context.num_layers
        model = context.target.without_sublayers(options.sublayers(context.num_layers))
        super().__init__(SelfDraftExpander(model, Needs(scratch_slots=options.draft_length)), self._grow, 1)
        self._options, self._chain = options, ChainOptions(options.draft_length)
        self._exits: dict[History, ExitThreshold] = self.per_request(lambda: ExitThreshold(options.min_confidence))

    def observe(self, history: History, sync: Sync) -> None:
        super().observe(history, sync)
        self._exits[history].learn(sync.new_tokens, self._options)

    def draft(self, histories: list[History]) -> list[Tree]:
        trees = super().draft(histories)
        for history, tree in zip(histories, trees, strict=True):
            self._exits[history].drafted = tree.tokens
        return trees

    def _grow(self, root: Node, history: History) -> Growth:
        return grow_chain(self._chain, root, history, self._exits[history].threshold)


def check(options: Options, target: "Checkpoint") -> None:
    for name in ("skip_attention", "skip_mlp"):
        if outside := [layer for layer in getattr(options, name) or () if not 0 <= layer < target.num_layers]:
            raise InputError(
                f"{name} has layer {outside[0]}, and {target.name} has layers 0 to {target.num_layers - 1}. "
                "Search again for this model, with `outrider train self-speculative`.",
                key=(name,),
            )


register_speculative(
    name="self-speculative",
    summary="The target drafts for itself, with a fixed set of sublayers skipped.",
    paper="Zhang et al., Draft & Verify: Lossless Large Language Model Acceleration via Self-Speculative Decoding",
    deviations="The search for the set of sublayers uses a Parzen estimator, and scores candidates on the target's "
    "recorded text. The paper uses a Gaussian process, and times real decoding.",
    options=Options,
    drafter=SelfSpeculativeDrafter,
    check=check,
    requires=Requirements(shares_target=True, capabilities=(Capability.SKIP_SUBLAYERS,), replay="none"),
)
