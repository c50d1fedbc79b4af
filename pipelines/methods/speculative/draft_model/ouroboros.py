"""Ouroboros: a pool of n-grams from the target's outputs speeds up the draft model, and lengthens its drafts."""

from collections.abc import Mapping
from dataclasses import dataclass

from outrider.pipelines.registry.requirements import DRAFT_MODEL, Requirements
from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.drafter import DrafterContext, History, Needs, Sync
from outrider.pipelines.speculative.drafters.staged import StagedExpander
from outrider.pipelines.speculative.drafters.tree_drafter import Growth, TreeDrafter
from outrider.pipelines.speculative.retrieval.ngram import JacobiWindow, NgramPool, TokenPath, merge_paths
from outrider.pipelines.speculative.tenants import PerTenant
from outrider.pipelines.speculative.tree import Node, TokenProbs
from outrider.pipelines.speculative.trees.chain import ChainOptions, grow_chain
from outrider.platform.settings.schema import Checked, option


@dataclass(frozen=True)
class Options(Checked):
    """The options of `ouroboros`."""

    draft_length: int = option(4, "The length of the draft model's chain", low=1, high=256, search=(2, 10))
    suffixes: int = option(2, "How many phrases extend a draft. The authors use 3", low=0, high=64, search=(0, 3))
    ngram: int = option(4, "The length of a phrase in tokens. The authors use 7", low=2, high=16, search=(2, 6))
    window: int = option(1, "How many phrases each draft step makes. The authors use 20", low=1, high=64)
    guesses: int = option(2, "The number of phrases kept for each first token. The authors use 20", low=1, high=64)


class PhraseExpander(StagedExpander):
    """Runs the draft model with lookahead decoding, from a pool of phrases."""

    def __init__(self, options: Options, context: DrafterContext) -> None:
        super().__init__(context)
        self.needs = Needs(sampled_tokens=True)
        self._options, self._pools = options, PerTenant(lambda: NgramPool(options.guesses))
        self._windows: dict[History, JacobiWindow] = self.per_request()
        # The last node of each request's latest chain, and the phrases that were appended to it.
        self._sent: dict[History, tuple[Node, list[TokenPath]]] = self.per_request()

    def lengthened_chain(self, root: Node, history: History) -> Growth:
        chain = yield from grow_chain(ChainOptions(self._options.draft_length), root, history)
        tip = [root, *chain][-1]
        phrases = self._pools[history][tip.token][: self._options.suffixes]
        self._sent[history] = tip, phrases
        return merge_paths([tip.path, *(tip.path + phrase for phrase in phrases)], history)

    def hints(self, history: History, node: Node) -> list[TokenPath]:
        if history not in self._windows:
            self._windows[history] = JacobiWindow(history.tokens, self._options.window, self._options.ngram)
        return [*self._pools[history][node.token], *self._windows[history].columns()]

    def learn(self, history: History, node: Node, guesses: Mapping[TokenPath, TokenProbs]) -> None:
        if window := self._windows.get(history):
            for ngram in window.advance(node.token, {path: next(iter(best)) for path, best in guesses.items()}):
                self._pools[history].add(ngram)

    def observe(self, history: History, sync: Sync) -> None:
        pool, ngram = self._pools[history], self._options.ngram
        if history in self._sent:
            tip, phrases = self._sent.pop(history)
            for phrase in phrases:  # replace each phrase with the tokens that the target sampled along it
                corrected = (sync.sampled_tokens.get(tip.path + phrase[:n], token) for n, token in enumerate(phrase))
                pool.replace(tip.token, phrase, tuple(corrected))
        # Add the runs of draft tokens that the target agreed with, even those after a rejected token.
        for start in filter(None, sync.sampled_tokens):
            path = start
            while path in sync.sampled_tokens and len(path) < len(start) + ngram - 1:
                path += (sync.sampled_tokens[path],)
            if len(path) == len(start) + ngram - 1:
                pool.add(path[-ngram:])
        pool.add_text(history.tokens, sync.keep_length, ngram)


def drafter(options: Options, context: DrafterContext) -> TreeDrafter:
    expander = PhraseExpander(options, context)
    return TreeDrafter(expander, expander.lengthened_chain, num_candidates=1)


register_speculative(
    name="ouroboros",
    summary="A draft model drafts phrase by phrase, from a pool that also learns from the target's rejected rows.",
    paper="Zhao et al., Ouroboros: Generating Longer Drafts Phrase by Phrase for Faster Speculative Decoding",
    deviations="The draft model's chain is cut at `draft_length`, even within a phrase. The pool also takes phrases "
    "from prompts and replies.",
    options=Options,
    drafter=drafter,
    requires=Requirements(DRAFT_MODEL, replay="none"),
)
