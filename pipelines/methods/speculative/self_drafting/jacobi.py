"""Jacobi decoding: every position of a block is predicted from the last pass's tokens, until none of them changes."""

from dataclasses import dataclass

from outrider.pipelines.registry.requirements import Requirements
from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.drafter import DrafterContext, History, ModelFreeDrafter, Needs, Sync
from outrider.pipelines.speculative.tree import Tree
from outrider.platform.settings.schema import Checked, option


@dataclass(frozen=True)
class Options(Checked):
    """The options of `jacobi`."""

    block: int = option(6, "The number of positions that are solved together", low=2, high=256, search=(2, 16))


class JacobiDrafter(ModelFreeDrafter):
    """Drafts the tokens that the target sampled at the rejected rows of the last forward pass."""

    def __init__(self, options: Options, context: DrafterContext) -> None:
        super().__init__()
        self.needs, self._block = Needs(sampled_tokens=True), options.block
        self._iterates: dict[History, list[int]] = self.per_request()

    def observe(self, history: History, sync: Sync) -> None:
        self._iterates[history] = list(sync.sampled_tokens.values())[len(sync.new_tokens) :]

    def draft_one(self, history: History) -> Tree:
        """The block's last position is not drafted, since nothing in the block is predicted from it."""
        count = min(-len(history.output_tokens) % self._block, history.max_depth)  # the prefill gave the first token
        return Tree.chain([*self._iterates[history], *[history.tokens[-1]] * count][:count])


register_speculative(
    name="jacobi",
    summary="The target solves a block of tokens at a time by fixed-point iteration, with no separate drafter.",
    paper="Santilli et al., Accelerating Transformer Inference for Translation via Parallel Decoding",
    deviations="This is the block variant, PGJ. A block starts as copies of the last token and not as padding, and "
    "each forward pass commits every position that can no longer change. Under the shared noise, sampling has a fixed "
    "point too.",
    options=Options,
    drafter=JacobiDrafter,
    requires=Requirements(replay="none"),
)
