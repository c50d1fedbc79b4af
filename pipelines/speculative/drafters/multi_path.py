"""Several chains that are sampled independently. Those that begin alike share their rows."""

from dataclasses import dataclass

from outrider.pipelines.speculative.draft_sampling import DraftSampler, sample_token
from outrider.pipelines.speculative.drafter import DrafterContext, History
from outrider.pipelines.speculative.drafters.tree_drafter import Growth, TreeDrafter
from outrider.pipelines.speculative.rng import KeyedRNG
from outrider.pipelines.speculative.tree import Node, TokenProbs, Tree
from outrider.platform.settings.schema import Checked, option


@dataclass(frozen=True)
class MultiPathOptions(Checked):
    paths: int = option(2, "Chains that are sampled in a round", low=1, high=16, search=(2, 4))
    draft_length: int = option(4, "Tokens in each", low=1, high=64, search=(2, 8))


class _IndependentSampler(DraftSampler):
    """Samples one token, with replacement, for each chain that passes through the node."""

    def sample_children(self, node: Node, probs: TokenProbs, count: int, rng: KeyedRNG) -> None:
        for index in (node.sample_indices or []) if probs else ():
            token = sample_token(probs, rng)
            child = node.children.get(token) or node.add(token, probs[token])
            child.proposal_probs, child.sample_indices = probs, [*(child.sample_indices or ()), index]


INDEPENDENT_SAMPLES = _IndependentSampler(samples=True)


class MultiPathDrafter(TreeDrafter):
    """At temperature 0 they all coincide.

    Their length is fixed before any is drawn, as if none shared a row. Were they to run on until a cache is full,
    those that begin alike would run longer, and the best of them would not have the odds that a rule takes it to have.
    """

    def __init__(self, options: MultiPathOptions, resources: DrafterContext) -> None:
        super().__init__(resources, self._levels, num_candidates=1)
        self._options = options

    def draft(self, histories: list[History]) -> list[Tree]:
        drafting = [history for history in histories if history.max_depth]
        for history in drafting:
            fitting = history.max_nodes // self._paths(history)
            history.max_depth = min(self._options.draft_length, history.max_depth, fitting)
        if self.expander.num_free_slots is not None:
            self._share_room(drafting)
        return super().draft(histories)

    def _paths(self, history: History) -> int:
        return min(self._options.paths, history.max_nodes)

    def _share_room(self, histories: list[History]) -> None:
        """Shortens the drafts until the guesser has room for them all. A last level is not run, and so needs none."""
        backlogs = [
            self.expander.num_pending_tokens(history) for history in histories
        ]  # which frees the last round's slots
        room = self.expander.num_free_slots or 0
        for history, backlog in zip(histories, backlogs, strict=True):
            if backlog > room:
                history.max_depth = 0
            else:
                history.max_depth = min(history.max_depth, 1 + (room - backlog) // self._paths(history))
                room -= backlog + (history.max_depth - 1) * self._paths(history)

    def _levels(self, root: Node, history: History) -> Growth:
        level, root.sample_indices = [root], list(range(self._paths(history)))
        for _ in range(history.max_depth):
            yield level
            if not (level := [child for node in level for child in node.children.values()]):
                break
        return list(root.descendants())
