"""SAM-Decoding: copy what followed the longest matching suffix, in the request or in a corpus.

After a short match, a fallback drafter drafts instead.
"""

import heapq
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Literal

from outrider.pipelines.registry.method import find_method
from outrider.pipelines.registry.requirements import Requirements
from outrider.pipelines.registry.speculative import borrow_drafter, register_speculative
from outrider.pipelines.speculative.drafter import Drafter, DrafterContext, History, Sync
from outrider.pipelines.speculative.retrieval.corpus_index import check_index, read_index
from outrider.pipelines.speculative.retrieval.suffix_automaton import CorpusIndex, SuffixAutomaton, SuffixMatch
from outrider.pipelines.speculative.tree import Node, Tree
from outrider.platform.settings.schema import Checked, option

_FALLBACKS = {"token-recycling": "token-recycling", "model": "opt-tree"}
_WIDTH = 8  # the most nodes in each level of a tree that is drafted from the corpus


@dataclass(frozen=True)
class Options(Checked):
    """The options of `sam-decoding`."""

    draft_length: int = option(11, "The longest copy. The paper uses 39", low=1, high=256, search=(3, 24))
    corpus: str | None = option(None, "An index that `outrider index` wrote, to copy from as well")
    len_bias: int = option(
        5, "Subtracted from the length of a match in the corpus, to favour the request's own text", low=0, high=256
    )
    fallback: Literal["token-recycling", "model", "none"] = option(
        "token-recycling", "What drafts after a short match. `model` is a tree from the draft model or head"
    )
    len_threshold: int = option(3, "The shortest match to copy from. The paper uses 5", low=1, high=256, search=(2, 8))
    nodes: int = option(5, "The tokens in the fallback's tree. The paper has about 60", low=1, high=256, search=(2, 16))
    copy_factor: float = option(4.0, "With no fallback, the tokens drafted for each token matched", low=0, high=256)


@dataclass
class _MatchState:
    """One request's suffix automaton, and its longest match in the corpus."""

    automaton: SuffixAutomaton = field(default_factory=SuffixAutomaton)
    in_corpus: SuffixMatch = field(default_factory=SuffixMatch)


class SamDrafter(Drafter):
    """Copies after a long match, and leaves the other requests of the batch to the fallback drafter."""

    def __init__(self, options: Options, context: DrafterContext) -> None:
        self._options = options
        self._corpus = None if options.corpus is None else read_index(options.corpus, context.vocab_size)
        self._states: dict[History, _MatchState] = self.per_request(_MatchState)
        self._fallback: Drafter | None = None
        if options.fallback != "none":
            self._fallback = borrow_drafter(_FALLBACKS[options.fallback], context, nodes=options.nodes)
        super().__init__(self._fallback)

    def observe(self, history: History, sync: Sync) -> None:
        state = self._states[history]
        new_tokens = history.tokens[len(state.automaton.tokens) :]
        state.automaton.extend(new_tokens)
        if self._corpus:
            state.in_corpus = self._corpus.advance(state.in_corpus, new_tokens)
        super().observe(history, sync)  # the fallback learns from the rounds that it did not draft, too

    def draft(self, histories: list[History]) -> list[Tree]:
        if not self._fallback:
            return [self._draft_without_fallback(history) for history in histories]
        trees = {history: self._long_copy(history) for history in histories}
        rest = [history for history, tree in trees.items() if not tree.tokens]
        trees.update(zip(rest, self._fallback.draft(rest), strict=True))
        return list(trees.values())

    def _long_copy(self, history: History) -> Tree:
        options, state = self._options, self._states[history]
        automaton, in_request, in_corpus = state.automaton, state.automaton.longest_repeat(), state.in_corpus
        if max(in_request.length, in_corpus.length - options.len_bias) < options.len_threshold:
            return Tree()
        count = min(options.draft_length, history.max_depth)
        if self._corpus and in_corpus.length - options.len_bias > in_request.length:
            tokens = self._corpus.continuation(in_corpus.state, count)
        else:
            tokens = automaton.continuation(automaton.state_with_continuation(in_request.state, count), count)
        return replace(Tree.chain(tokens), copied_rows=set(range(1, len(tokens) + 1)))

    def _draft_without_fallback(self, history: History) -> Tree:
        options, state = self._options, self._states[history]
        in_request, in_corpus = state.automaton.longest_repeat(), state.in_corpus
        length = max(in_request.length, in_corpus.length - options.len_bias)
        count = min(int(options.copy_factor * length), options.draft_length, history.max_nodes)
        if self._corpus and length > in_request.length:
            return _most_frequent_tree(self._corpus, in_corpus.state, count, history.max_depth)
        return Tree.chain(state.automaton.continuation(in_request.state, min(count, history.max_depth)))


def _most_frequent_tree(corpus: CorpusIndex, state: int, count: int, max_depth: int) -> Tree:
    """A tree of the continuations that occur most often in the corpus, grown best first."""
    nodes, widths = list[Node](), Counter[int]()
    queue = [(-1.0, tuple[int, ...](), Node(0), state)]
    while queue and len(nodes) <= count:
        *_, node, state = heapq.heappop(queue)
        widths[node.depth] += 1
        if widths[node.depth] <= _WIDTH:
            nodes.append(node)
            for token, frequency, after in corpus.successors(state, _WIDTH) if node.depth < max_depth else ():
                child = node.add(token, frequency)
                heapq.heappush(queue, (-child.value, child.path, child, after))
    return Tree.from_nodes(nodes[1:])


def requirements(options: Options) -> Requirements:
    fallback = _FALLBACKS.get(options.fallback)
    return find_method(fallback).default_requirements if fallback else Requirements()


register_speculative(
    name="sam-decoding",
    summary="Copies what followed the longest match in the request or a corpus. After a short match, a fallback "
    "drafter drafts.",
    paper="Hu et al., SAM Decoding: Speculative Decoding via Suffix Automaton",
    deviations="A copy from the corpus stops at the end of its document, and an empty copy also goes to the fallback. "
    "A draft model or head grows the tree of `opt-tree`, in place of EAGLE-2's. `len_bias` also applies when there is "
    "no fallback.",
    options=Options,
    drafter=SamDrafter,
    check=lambda options, target: check_index(options.corpus, target),
    requires=requirements,
)
