"""Prompt lookup: copy what followed the earliest occurrence of the longest recent n-gram."""

from dataclasses import dataclass

from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.drafter import DrafterContext, History, ModelFreeDrafter
from outrider.pipelines.speculative.retrieval.corpus import TokenCorpus
from outrider.pipelines.speculative.tree import Tree
from outrider.platform.core.errors import InputError
from outrider.platform.settings.schema import Checked, option


@dataclass(frozen=True)
class Options(Checked):
    """The options of `prompt-lookup`."""

    draft_length: int = option(5, "The most tokens copied; Spec-Bench uses 10", low=1, high=256, search=(1, 16))
    max_ngram: int = option(3, "The longest suffix of the text to look up", low=1, high=64, search=(3, 6))
    min_ngram: int = option(1, "The shortest match to copy from", low=1, high=64, search=(1, 3))
    short_copies: bool = option(True, "Use a match that is too near the end to give a whole draft; Spec-Bench does not")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_ngram > self.max_ngram:
            raise InputError(f"min_ngram ({self.min_ngram}) cannot exceed max_ngram ({self.max_ngram}).")


class PromptLookupDrafter(ModelFreeDrafter):
    """Drafts a chain from the earliest occurrence of the longest matching suffix in the request's own text."""

    def __init__(self, options: Options, context: DrafterContext) -> None:
        super().__init__()
        self._options = options
        self._texts: dict[History, TokenCorpus] = self.per_request(TokenCorpus)

    def draft_one(self, history: History) -> Tree:
        options, text = self._options, self._texts[history]
        text.sync(history.tokens, history.num_assumed_tokens)
        matches = text.matches(history.tokens[-options.max_ngram :])
        for length in range(len(matches), options.min_ngram - 1, -1):
            wanted = max(options.draft_length, length + 1)  # so that the match cannot overlap the suffix
            copy = text.read(matches[length - 1][0], wanted)
            if options.short_copies or len(copy) == wanted:
                return Tree.chain(copy[: min(options.draft_length, history.max_depth)])
        return Tree()


register_speculative(
    name="prompt-lookup",
    summary="Copies a continuation from earlier in the prompt or the reply.",
    paper="Saxena, Prompt Lookup Decoding",
    deviations="A match near the end of the text gives a short draft, whereas the author's code tries a shorter "
    "n-gram. Spec-Bench's settings are `draft_length=10 short_copies=false`.",
    options=Options,
    drafter=PromptLookupDrafter,
)
