"""Lookahead decoding: each forward pass advances a Jacobi window, and verifies n-grams that earlier passes produced."""

from dataclasses import dataclass

from outrider.pipelines.registry.requirements import Requirements
from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.drafter import DrafterContext, History, ModelFreeDrafter, Needs, Sync
from outrider.pipelines.speculative.retrieval.ngram import JacobiWindow, NgramPool, merge_paths
from outrider.pipelines.speculative.tree import Tree
from outrider.platform.settings.schema import Checked, option


@dataclass(frozen=True)
class Options(Checked):
    """The options of `lookahead`."""

    ngram: int = option(4, "The length of an n-gram (the paper's N). Spec-Bench uses 5", low=2, high=16, search=(2, 5))
    window: int = option(
        2, "The n-grams produced in a pass (the paper's W). Spec-Bench uses 7", low=1, high=64, search=(1, 7)
    )
    guesses: int = option(
        2, "The n-grams verified in a pass (the paper's G). Spec-Bench uses 7", low=1, high=64, search=(1, 7)
    )
    from_text: bool = option(True, "Also add the n-grams of the prompt and the reply to the pool. Spec-Bench does not")


class LookaheadDrafter(ModelFreeDrafter):
    """Drafts one tree from the request's Jacobi window and the pooled n-grams that start at the last token."""

    def __init__(self, options: Options, context: DrafterContext) -> None:
        super().__init__()
        self.needs, self._options = Needs(sampled_tokens=True), options
        self._states: dict[History, tuple[JacobiWindow, NgramPool]] = self.per_request()

    def observe(self, history: History, sync: Sync) -> None:
        options, tokens = self._options, history.tokens
        if history not in self._states:
            self._states[history] = JacobiWindow(tokens, options.window, options.ngram), NgramPool(options.guesses)
        window, pool = self._states[history]
        for ngram in window.advance(tokens[sync.keep_length - 1], sync.sampled_tokens):
            pool.add(ngram)
        if options.from_text:
            pool.add_text(tokens, sync.keep_length, options.ngram)

    def draft_one(self, history: History) -> Tree:
        window, pool = self._states[history]
        return Tree.from_nodes(merge_paths([*pool[history.tokens[-1]], *window.columns()], history))


register_speculative(
    name="lookahead",
    summary="The target's own Jacobi iterations fill a pool of n-grams, which the same forward passes verify.",
    paper="Fu et al., Break the Sequential Dependency of LLM Inference Using Lookahead Decoding",
    deviations="The window and the n-grams form one tree, so they share equal prefixes, and the window's tokens can "
    "be accepted too. Above temperature 0 the window is sampled, and not greedy. The method runs on one copy of the "
    "target.",
    options=Options,
    drafter=LookaheadDrafter,
    requires=Requirements(replay="none"),
)
