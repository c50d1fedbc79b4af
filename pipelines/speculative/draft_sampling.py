"""Drafters that sample their tokens, and the `rule` option that sets a shape to work with one."""

from dataclasses import replace
from typing import Any, Literal

from outrider.pipelines.speculative.acceptance.block import block_verification
from outrider.pipelines.speculative.acceptance.rejection import (
    DRAFT_TOP_K,
    apply_sampling_params,
    normalised,
    rejection_sampling,
    sample_token,
)
from outrider.pipelines.speculative.acceptance.rule import EXACT_MATCH, AcceptanceRule
from outrider.pipelines.speculative.drafter import DrafterContext, History, Needs
from outrider.pipelines.speculative.drafters.factory import make_expander
from outrider.pipelines.speculative.drafters.tree_drafter import TreeDrafter, TreePolicy
from outrider.pipelines.speculative.expander import Expander, GreedyExpander
from outrider.pipelines.speculative.rng import DRAFT, KeyedRNG
from outrider.pipelines.speculative.tree import Node, TokenProbs, Tree
from outrider.platform.settings.schema import option

TreeRule = Literal["match", "rejection"]
ChainRule = Literal["match", "rejection", "block"]
TOP_K_DEVIATION = f"A draft token is sampled from the drafter's best {DRAFT_TOP_K}."
REJECTION_SAMPLING = AcceptanceRule(rejection_sampling, "same-distribution", Needs(logits=True))
BLOCK_VERIFICATION = replace(REJECTION_SAMPLING, accept=block_verification)
_RULES = {"match": EXACT_MATCH, "rejection": REJECTION_SAMPLING, "block": BLOCK_VERIFICATION}


def rule_option() -> Any:
    return option("match", "How drafts are accepted. Any but match keeps plain's distribution, and not its tokens")


def chosen_rule(options: Any) -> AcceptanceRule:
    return _RULES[options.rule]


def drafter_for(
    rule: ChainRule, source: DrafterContext | Expander, shape: TreePolicy, siblings: int = 1
) -> TreeDrafter:
    return (TreeDrafter if rule == "match" else SampledDrafter)(source, shape, siblings)


class SampledDrafter(TreeDrafter):
    """A node's children are drawn without replacement, and come in that order. At temperature 0 they are its best.

    The shape must take the first few, and decide on each without a look at it or at anything beneath it.
    """

    def __init__(self, source: DrafterContext | Expander, shape: TreePolicy, siblings: int = 1) -> None:
        guesser = source if isinstance(source, Expander) else make_expander(source)
        super().__init__(GreedyExpander(guesser), shape, max(DRAFT_TOP_K, siblings))
        self._siblings = siblings

    def attach(self, history: History, node: Node, guesses: TokenProbs) -> None:
        node.next_token_probs, draw = guesses, history.sampler.metadata(history.tokens, node.path)
        if draw.temperature:
            self.draw_children(node, apply_sampling_params(guesses, draw), node_rng(history, node, DRAFT))
        else:
            super().attach(history, node, dict(list(guesses.items())[: self._siblings]))

    def draw_children(self, node: Node, odds: TokenProbs, dice: KeyedRNG) -> None:
        left = odds
        while left and len(node.children) < self._siblings:
            token = sample_token(left, dice)
            node.add(token, odds[token]).proposal_probs = left
            left = normalised({other: chance for other, chance in left.items() if other != token})


class ConfidingDrafter(SampledDrafter):
    """Sends its guesses at every node that it expanded, for a rule that compares them with the target's."""

    def pack(self, root: Node, nodes: list[Node]) -> Tree:
        beliefs = {row: node.next_token_probs for row, node in enumerate([root, *nodes]) if node.next_token_probs}
        return replace(Tree.from_nodes(nodes), next_token_probs=beliefs)


def node_rng(history: History, node: Node, stream: int) -> KeyedRNG:
    return KeyedRNG(history.sampler.noise_key(len(history.tokens)), stream, node.path)
