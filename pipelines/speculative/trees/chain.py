"""The simplest tree policy: a chain, which may end early at a token of low confidence."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from outrider.pipelines.speculative.acceptance.rule import rule_option
from outrider.pipelines.speculative.drafter import Drafter, DrafterContext, History
from outrider.pipelines.speculative.drafters.tree_drafter import DeviceChainDrafter, Growth, TreeDrafter
from outrider.pipelines.speculative.tree import Node
from outrider.platform.settings.schema import Checked, option


def min_confidence_option(default: float, search: tuple[float, float] = (0, 0.8)) -> Any:
    """The `min_confidence` option of a method that drafts a chain."""
    return option(default, "End the chain after a token whose confidence is below this", low=0, high=1, search=search)


@dataclass(frozen=True)
class ChainOptions(Checked):
    """The options of a method that drafts a chain."""

    draft_length: int = option(4, "The most tokens drafted in a round", low=1, high=256, search=(1, 10))
    min_confidence: float = min_confidence_option(0.0)


@dataclass(frozen=True)
class ChainRuleOptions(ChainOptions):
    """The options of a chain that any acceptance rule may judge."""

    rule: str = rule_option()


def grow_chain(options: ChainOptions, root: Node, history: History, min_confidence: float | None = None) -> Growth:
    """If `min_confidence` is given, it replaces the option for this round."""
    tip, threshold = root, options.min_confidence if min_confidence is None else min_confidence
    while tip.depth < min(options.draft_length, history.max_depth) and tip.chance >= threshold:
        yield [tip]
        if not tip.children:
            break
        (tip,) = tip.children.values()
    return list(root.descendants())


def make_chain_drafter(options: ChainOptions, context: DrafterContext) -> Drafter:
    tree_policy = partial(grow_chain, options)
    if options.min_confidence or context.draft_sampler.samples:  # the CPU must then see the result of each step
        return TreeDrafter(context, tree_policy, num_candidates=1)
    return DeviceChainDrafter(context, tree_policy, options.draft_length)
