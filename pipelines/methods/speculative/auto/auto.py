"""The default: each round, spend on drafting and on a wider pass only what the measured cost curves say will pay.

Copies from the request's own text go into one tree with the guesses of the draft model or, if there is none, with what
the target has predicted after the same tokens before. Every node has a learned chance of acceptance. The batch's
nodes compete for the target's rows, so under load none is sent.
"""

from collections import defaultdict, deque
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

from outrider.pipelines.methods.speculative.auto.acceptance_estimator import AcceptanceEstimator, RunningRate
from outrider.pipelines.methods.speculative.auto.cost_model import SpeculationCostModel
from outrider.pipelines.methods.speculative.auto.merged_tree import MergedTree
from outrider.pipelines.methods.speculative.auto.successor_table import TARGET_TOP_K, SuccessorTable
from outrider.pipelines.registry.method import register
from outrider.pipelines.registry.requirements import (
    DraftRequirement,
    Replay,
    Requirements,
)
from outrider.pipelines.registry.speculative import (
    SpeculativeMethod,
)
from outrider.pipelines.speculative.drafter import Drafter, DrafterContext, History, Needs, Sync
from outrider.pipelines.speculative.drafters.factory import make_expander
from outrider.pipelines.speculative.tenants import PerTenant
from outrider.pipelines.speculative.tree import Node, Tree, best_nodes
from outrider.platform.config import DecoderConfig
from outrider.platform.settings.schema import Checked, option

if TYPE_CHECKING:
    from outrider.platform.checkpoints.checkpoint import Checkpoint

_LEAST_VALUE = 0.04  # a node is not worth its bookkeeping below this, even when its row is free
_CHOICES = 4
_PASS_WIDTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)  # that a draft step may take
_TYPICAL_REPLY = 64  # tokens still to come, until replies have been seen to end
_CATCH_UP_TOKENS = 64  # that the draft model reads in one round, where a long prompt must not stall the batch
_MODEL_SHARE = 0.6  # of a draft model's saving, since copying alone would have made the rest

_Ranked = list[tuple[Node, MergedTree]]


@dataclass(frozen=True)
class Options(Checked):
    max_nodes: int = option(
        47, "The most draft tokens in a pass, over the whole batch", low=1, high=1024, search=(5, 63)
    )
    max_depth: int = option(32, "The most levels", low=1, high=256)


class AutoDrafter(Drafter):
    def __init__(self, options: Options, resources: DrafterContext) -> None:
        assert resources.target_cost, "the method must declare that it is priced"
        self.model = make_expander(resources) if resources.draft_model else None
        super().__init__(self.model)
        self.needs = self.model.needs if self.model else Needs(top_logprobs=TARGET_TOP_K)
        self._habits = PerTenant(SuccessorTable)
        self._options, self._target_cost, self._draft_cost = options, resources.target_cost, resources.draft_cost
        self._trees: dict[History, MergedTree] = {}
        self._odds, self._first_choice = AcceptanceEstimator(), RunningRate(0.7)
        self._speedups: dict[int, float] = defaultdict(lambda: 1.0)  # expected of recent rounds, by batch size
        self._reply_lengths: deque[int] = deque(maxlen=32)

    def draft(self, histories: list[History]) -> list[Tree]:
        trees = [self._restart(history) for history in histories]
        context, load = fmean(len(history.tokens) for history in histories), len(trees).bit_length()
        pricing = SpeculationCostModel(
            self._target_cost, len(trees), context, self._options.max_nodes, self._speedups[load]
        )
        floor = max(_LEAST_VALUE, pricing.min_node_cost)
        grown = {tree: tree.grow(floor, self._max_depth(tree)) for tree in trees}

        eligible = [tree for tree in self._worth_catching_up(trees, pricing) if self._catch_up(tree.history)]
        seconds = 0.0
        while self.model and self._draft_cost and (frontier := self._worth_expanding(_rank(grown), eligible, pricing)):
            batch = defaultdict(list)
            for node, tree in frontier:
                batch[tree.history].append(node)
            guesses = self.model.expand(batch, _CHOICES)
            seconds += pricing.draft_seconds(self._draft_cost, len(frontier))
            for tree in (self._trees[history] for history in batch):
                if answered := {node: guesses[node] for node in batch[tree.history] if node in guesses}:
                    tree.expanded |= answered
                    grown[tree] = tree.grow(floor, self._max_depth(tree))
                else:
                    eligible.remove(tree)  # it has outgrown the drafter's window, cache or depth

        ranked = _rank(grown)
        chosen = ranked[: pricing.best_size([node.value for node, _ in ranked])[0]]
        tokens = 1 + sum(node.value for node, _ in chosen) / len(trees)
        speedup = tokens * pricing.plain_seconds / (seconds + pricing.verify_seconds(len(chosen)))
        self._speedups[load] += (max(1.0, speedup) - self._speedups[load]) / 8
        return [tree.to_tree([node for node, owner in chosen if owner is tree]) for tree in trees]

    def observe(self, history: History, sync: Sync) -> None:
        if self.model:
            super().observe(history, sync)
        elif tree := self._trees.get(history):
            tree.observe(sync)

    def prefill(self, history: History) -> None:
        """The draft model gets a prompt only once that is expected to pay, in `_catch_up`."""

    def forget(self, history: History, finished: bool) -> None:
        if tree := self._trees.pop(history, None):
            tree.update_rates(self._first_choice)
        if finished:
            self._reply_lengths.append(len(history.output_tokens))
        super().forget(history, finished)

    def _restart(self, history: History) -> MergedTree:
        if history not in self._trees:
            self._trees[history] = MergedTree(history, self._odds, None if self.model else self._habits[history])
        tree = self._trees[history]
        tree.update_rates(self._first_choice)
        tree.restart()
        return tree

    def _max_depth(self, tree: MergedTree) -> int:
        return min(self._options.max_depth, tree.history.max_depth)

    def _worth_catching_up(self, trees: list[MergedTree], pricing: SpeculationCostModel) -> list[MergedTree]:
        """The sequences whose rest is likely to repay the draft model for reading what it has not yet seen."""
        if not self.model or not self._draft_cost:
            return []
        saving = _MODEL_SHARE * pricing.saving_per_token(self._draft_cost, self._first_choice.value)
        if saving <= 0:
            self._first_choice.decay()  # so that a drafter that was given up on is tried again in time
            return []
        return [
            tree
            for tree in trees
            if self._draft_cost(self.model.num_pending_tokens(tree.history), 1, len(tree.history.tokens) / 2)
            < saving * self._tokens_to_come(tree.history)
        ]

    def _catch_up(self, history: History) -> bool:
        """Whether the draft model may guess this round. Beside other streams, a round reads one chunk of a backlog."""
        assert self.model
        if not history.needs_short_steps or (backlog := self.model.num_pending_tokens(history)) <= _CATCH_UP_TOKENS:
            return True
        history.read_to = len(history.tokens) - backlog + _CATCH_UP_TOKENS
        self.model.prefill(history)
        return self.model.num_pending_tokens(history) == backlog  # then it cannot read ahead, and reads when it guesses

    def _tokens_to_come(self, history: History) -> float:
        done = len(history.tokens) - history.sampler.prompt_length
        rests = [length - done for length in self._reply_lengths if length > done]
        return min(history.max_depth, fmean([_TYPICAL_REPLY, *rests]))

    def _worth_expanding(self, ranked: _Ranked, eligible: list[MergedTree], pricing: SpeculationCostModel) -> _Ranked:
        """The nodes for the next draft step: as many as profit most from their likely children, or none."""
        assert self.model and self._draft_cost
        values = [node.value for node, _ in ranked]
        size, best_profit = pricing.best_size(values)
        candidates = [
            (node, tree)
            for node, tree in [*((tree.root, tree) for tree in eligible), *ranked[:size]]
            if tree in eligible and node not in tree.expanded and node.depth < self._max_depth(tree)
            if not (self.model.level_by_level and node.parent) or node.parent in tree.expanded
        ]
        hopes = [node.value * self._hope(node) for node, _ in candidates]
        best_width = 0
        for width in sorted({min(width, len(candidates)) for width in _PASS_WIDTHS} - {0}):
            _, profit = pricing.best_size(sorted(values + hopes[:width], reverse=True))
            profit -= pricing.in_tokens(pricing.draft_seconds(self._draft_cost, width))
            if profit > best_profit:
                best_width, best_profit = width, profit
        return candidates[:best_width]

    def _hope(self, node: Node) -> float:
        """The chance that the draft model names a right child that the node does not have yet."""
        return self._first_choice.value * (1 - sum(child.chance for child in node.children.values()))


def _rank(grown: dict[MergedTree, list[Node]]) -> _Ranked:
    """The batch's nodes, best first and so parents first, within each sequence's own limit."""
    pairs = [(node, tree) for tree, nodes in grown.items() for node in best_nodes(nodes, tree.history.max_nodes)]
    return sorted(pairs, key=lambda pair: -pair[0].value)


class AutoMethod(SpeculativeMethod):
    """The default method, which adapts to the kind of target and to whether there is a draft model."""

    def name_for(self, target: "Checkpoint") -> str | None:
        """On a diffusion model the only other exact method costs more arithmetic, so `auto` is plain decoding."""
        return "plain" if target.denoiser_spec else None

    def replay(self, config: DecoderConfig, options: Options) -> Replay:
        """Without a draft model, the drafter learns from the target's logprobs, which a recording lacks."""
        return "target" if config.draft else "none"


register(
    AutoMethod(
        name="auto",
        summary="Merges copying and the draft model, if there is one, in a tree sized by the measured cost of a pass.",
        options=Options,
        drafter=AutoDrafter,
        requires=Requirements(DraftRequirement("optional", any_head=True), cost_tables=True),
    )
)
