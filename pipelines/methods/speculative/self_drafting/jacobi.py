"""Jacobi decoding: every position of a block is predicted from the last pass's guesses, until none of them changes."""

from dataclasses import dataclass

from outrider.pipelines.registry.method import register
from outrider.pipelines.registry.requirements import (
    Requirements,
)
from outrider.pipelines.registry.speculative import (
    SpeculativeMethod,
)
from outrider.pipelines.speculative.drafter import Drafter, DrafterContext, History, Needs, Sync
from outrider.pipelines.speculative.tree import Tree
from outrider.platform.settings.schema import Checked, option


@dataclass(frozen=True)
class Options(Checked):
    block: int = option(6, "Positions that are solved together", low=2, high=256, search=(2, 16))


class JacobiDrafter(Drafter):
    def __init__(self, options: Options, resources: DrafterContext) -> None:
        super().__init__()
        self.needs, self._block = Needs(sampled_tokens=True), options.block
        self._guesses: dict[History, list[int]] = {}

    def observe(self, history: History, sync: Sync) -> None:
        self._guesses[history] = list(sync.sampled_tokens.values())[len(sync.new_tokens) :]

    def draft(self, histories: list[History]) -> list[Tree]:
        return [self._rest_of_block(history) for history in histories]

    def forget(self, history: History, finished: bool) -> None:
        self._guesses.pop(history, None)

    def _rest_of_block(self, history: History) -> Tree:
        """The block's last position needs no guess, since nothing is predicted from it."""
        count = min(
            -len(history.output_tokens) % self._block, history.max_depth
        )  # the prompt's pass gave the first token
        return Tree.chain([*self._guesses[history], *[history.tokens[-1]] * count][:count])


register(
    SpeculativeMethod(
        name="jacobi",
        summary="Solves a block of tokens at a time by fixed-point iteration, with no drafter but the target.",
        paper="Santilli et al., Accelerating Transformer Inference for Translation via Parallel Decoding",
        deviations=(
            "It is the block variant, PGJ. A block starts as copies of the last token, not as padding, and a pass "
            "commits every position that can no longer change. Under the shared noise a sample has a fixed point too."
        ),
        options=Options,
        drafter=JacobiDrafter,
        requires=Requirements(replay="none"),
    )
)
