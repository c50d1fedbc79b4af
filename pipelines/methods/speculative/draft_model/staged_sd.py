"""Staged speculative decoding: a draft model grows a tree, and a trigram model drafts for the draft model."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from outrider.pipelines.registry.requirements import DRAFT_MODEL, Requirements
from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.drafter import DrafterContext, History, Sync
from outrider.pipelines.speculative.drafters.staged import StagedExpander
from outrider.pipelines.speculative.drafters.tree_drafter import TreeDrafter
from outrider.pipelines.speculative.retrieval.ngram import NgramModel, TokenPath
from outrider.pipelines.speculative.tenants import PerTenant
from outrider.pipelines.speculative.tree import Node, TokenProbs
from outrider.pipelines.speculative.trees.best_first import grow_best_first
from outrider.platform.settings.schema import Checked, option

_ORDER, _NUM_CANDIDATES = 3, 4


@dataclass(frozen=True)
class Options(Checked):
    """The options of `staged-sd`."""

    nodes: int = option(7, "The number of tokens in the draft tree", low=1, high=256, search=(2, 24))
    min_value: float = option(
        0.25, "Expand a node only if its path has at least this probability", low=0.001, high=1, search=(0.05, 0.6)
    )
    min_hint: float = option(
        0.15, "Compute a path early if its trigram probability is at least this", low=0.01, high=1, search=(0.05, 0.6)
    )


class TrigramStagedExpander(StagedExpander):
    """Computes, in the same forward pass as a node, the paths beneath it that a trigram model finds likely."""

    def __init__(self, options: Options, context: DrafterContext) -> None:
        super().__init__(context)
        self._options, self._trigrams = options, PerTenant(lambda: NgramModel(_ORDER))

    def observe(self, history: History, sync: Sync) -> None:
        self._trigrams[history].add_text(history.tokens, sync.keep_length)

    def hints(self, history: History, node: Node) -> list[TokenPath]:
        options, trigrams, before = self._options, self._trigrams[history], (*history.tokens[-_ORDER:], *node.path)
        found: list[tuple[TokenPath, float]] = [((), node.value)]
        for path, value in found:
            counts = trigrams.successor_counts(before + path) if node.depth + len(path) < options.nodes else {}
            scale = value / (sum(counts.values()) or 1)
            found += [((*path, token), n * scale) for token, n in counts.items() if n * scale >= options.min_hint]
        return [path for path, _ in found]

    def learn(self, history: History, node: Node, probs: Mapping[TokenPath, TokenProbs]) -> None:
        for path, successors in probs.items():
            for token, confidence in successors.items():
                self._trigrams[history].add((*history.tokens[-_ORDER:], *node.path, *path), token, confidence)


def drafter(options: Options, context: DrafterContext) -> TreeDrafter:
    tree_policy = partial(grow_best_first, nodes=options.nodes, min_value=options.min_value)
    return TreeDrafter(TrigramStagedExpander(options, context), tree_policy, _NUM_CANDIDATES)


register_speculative(
    name="staged-sd",
    summary="A draft model drafts a tree, and a trigram model saves it forward passes.",
    paper="Spector and Ré, Accelerating LLM Inference with Staged Speculative Decoding",
    deviations="The trigram model is not fitted beforehand to the draft model's samples. It learns from the draft "
    "model's predictions and from the requests, and backs off without Katz's discounts. The choice of nodes to expand "
    "is this project's own.",
    options=Options,
    drafter=drafter,
    requires=Requirements(DRAFT_MODEL),
)
