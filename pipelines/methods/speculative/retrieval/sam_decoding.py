"""SAM-Decoding: copy what followed the longest suffix, in the request or a corpus. A short match hands the round on."""

import heapq
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Literal

from outrider.pipelines.registry.method import find_method, register
from outrider.pipelines.registry.requirements import (
    Requirements,
)
from outrider.pipelines.registry.speculative import SpeculativeMethod, borrow_drafter
from outrider.pipelines.speculative.drafter import Drafter, DrafterContext, History, Sync
from outrider.pipelines.speculative.retrieval.corpus_index import check_index, read_index
from outrider.pipelines.speculative.retrieval.suffix_automaton import (
    FrozenSuffixAutomaton,
    SuffixAutomaton,
    SuffixMatch,
)
from outrider.pipelines.speculative.tree import Node, Tree
from outrider.platform.settings.schema import Checked, option

_FALLBACKS = {"token-recycling": "token-recycling", "model": "opt-tree"}
_WIDTH = 8  # of each level of a tree from the corpus


@dataclass(frozen=True)
class Options(Checked):
    draft_length: int = option(11, "The most tokens copied; the paper has 39", low=1, high=256, search=(3, 24))
    corpus: str | None = option(None, "What `outrider index` wrote, to copy from as well")
    len_bias: int = option(5, "Taken from the length of a match in the corpus", low=0, high=256)
    fallback: Literal["token-recycling", "model", "none"] = option(
        "token-recycling", "Who drafts after a short match. model is a tree from the draft model or head"
    )
    len_threshold: int = option(3, "The shortest match to copy after; the paper has 5", low=1, high=256, search=(2, 8))
    nodes: int = option(5, "Tokens in the fallback's tree; the paper has about 60", low=1, high=256, search=(2, 16))
    copy_factor: float = option(4.0, "With no fallback, tokens drafted for each token matched", low=0, high=256)


@dataclass
class _MatchState:
    own: SuffixAutomaton = field(default_factory=SuffixAutomaton)
    in_corpus: SuffixMatch = field(default_factory=SuffixMatch)


class SamDrafter(Drafter):
    def __init__(self, options: Options, resources: DrafterContext) -> None:
        self._options = options
        self._corpus = None if options.corpus is None else read_index(options.corpus, resources.vocab_size)
        self._readings: dict[History, _MatchState] = defaultdict(_MatchState)
        self._fallback: Drafter | None = None
        if options.fallback != "none":
            self._fallback = borrow_drafter(_FALLBACKS[options.fallback], resources, nodes=options.nodes)
        super().__init__(self._fallback)

    def observe(self, history: History, sync: Sync) -> None:
        reading = self._readings[history]
        news = history.tokens[len(reading.own.tokens) :]
        reading.own.extend(news)
        if self._corpus:
            reading.in_corpus = self._corpus.advance(reading.in_corpus, news)
        super().observe(history, sync)  # the fallback learns from the rounds that it did not draft, too

    def draft(self, histories: list[History]) -> list[Tree]:
        if not self._fallback:
            return [self._alone(history) for history in histories]
        trees = {history: self._long_copy(history) for history in histories}
        rest = [history for history, tree in trees.items() if not tree.tokens]
        trees.update(zip(rest, self._fallback.draft(rest), strict=True))
        return list(trees.values())

    def forget(self, history: History, finished: bool) -> None:
        self._readings.pop(history, None)
        super().forget(history, finished)

    def _long_copy(self, history: History) -> Tree:
        options, reading = self._options, self._readings[history]
        own, other = reading.own.longest_repeat(), reading.in_corpus
        if max(own.length, other.length - options.len_bias) < options.len_threshold:
            return Tree()
        count = min(options.draft_length, history.max_depth)
        if self._corpus and other.length - options.len_bias > own.length:
            tokens = self._corpus.continuation(other.state, count)
        else:
            tokens = reading.own.continuation(reading.own.state_with_continuation(own.state, count), count)
        return replace(Tree.chain(tokens), copied_rows=set(range(1, len(tokens) + 1)))

    def _alone(self, history: History) -> Tree:
        options, reading = self._options, self._readings[history]
        own, other = reading.own.longest_repeat(), reading.in_corpus
        length = max(own.length, other.length - options.len_bias)
        count = min(int(options.copy_factor * length), options.draft_length, history.max_nodes)
        if self._corpus and length > own.length:
            return _commonest(self._corpus, other.state, count, history.max_depth)
        return Tree.chain(reading.own.continuation(own.state, min(count, history.max_depth)))


def _commonest(corpus: FrozenSuffixAutomaton, state: int, count: int, max_depth: int) -> Tree:
    """The continuations that occur most often, best first."""
    nodes, widths = list[Node](), Counter[int]()
    queue = [(-1.0, tuple[int, ...](), Node(0), state)]
    while queue and len(nodes) <= count:
        *_, node, state = heapq.heappop(queue)
        widths[node.depth] += 1
        if widths[node.depth] <= _WIDTH:
            nodes.append(node)
            for token, share, after in corpus.successors(state, _WIDTH) if node.depth < max_depth else ():
                child = node.add(token, share)
                heapq.heappush(queue, (-child.value, child.path, child, after))
    return Tree.from_nodes(nodes[1:])


def requirements(options: Options) -> Requirements:
    return (
        Requirements() if options.fallback == "none" else find_method(_FALLBACKS[options.fallback]).default_requirements
    )


register(
    SpeculativeMethod(
        name="sam-decoding",
        summary="Copies what followed the longest match in the request or a corpus, and hands short matches on.",
        paper="Hu et al., SAM Decoding: Speculative Decoding via Suffix Automaton",
        deviations=(
            "A copy from the corpus ends with its document, and an empty one hands over too. A draft model or head "
            "grows the tree of `opt-tree`, in place of EAGLE-2's. `len_bias` also applies when there is no fallback."
        ),
        options=Options,
        drafter=SamDrafter,
        check=lambda options, target: check_index(options.corpus, target),
        requires=requirements,
    )
)
