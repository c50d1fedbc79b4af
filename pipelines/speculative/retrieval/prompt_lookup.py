"""Prompt lookup's drafter, which copies what followed an earlier occurrence of the request's last tokens."""

from collections import defaultdict
from dataclasses import dataclass

from outrider.pipelines.speculative.drafter import Drafter, DrafterContext, History
from outrider.pipelines.speculative.retrieval.corpus import TokenCorpus
from outrider.pipelines.speculative.tree import Tree
from outrider.platform.core.errors import InputError
from outrider.platform.settings.schema import Checked, option


@dataclass(frozen=True)
class PromptLookupOptions(Checked):
    """The options of `PromptLookupDrafter`."""

    draft_length: int = option(5, "The most tokens copied; Spec-Bench uses 10", low=1, high=256, search=(1, 16))
    max_ngram: int = option(3, "The longest suffix of the text to look up", low=1, high=64, search=(3, 6))
    min_ngram: int = option(1, "The shortest match to copy from", low=1, high=64, search=(1, 3))
    short_copies: bool = option(True, "Use a match that is too near the end to give a whole draft; Spec-Bench does not")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_ngram > self.max_ngram:
            raise InputError(f"min_ngram ({self.min_ngram}) cannot exceed max_ngram ({self.max_ngram}).")


class PromptLookupDrafter(Drafter):
    """Drafts a chain from the earliest occurrence of the longest matching suffix in the request's own text."""

    def __init__(self, options: PromptLookupOptions, context: DrafterContext) -> None:
        super().__init__()
        self._options = options
        self._texts: dict[History, TokenCorpus] = defaultdict(TokenCorpus)

    def draft(self, histories: list[History]) -> list[Tree]:
        return [Tree.chain(self._copy(history)) for history in histories]

    def forget(self, history: History, finished: bool) -> None:
        self._texts.pop(history, None)

    def _copy(self, history: History) -> list[int]:
        options, text = self._options, self._texts[history]
        text.sync(history.tokens, history.num_assumed_tokens)
        matches = text.matches(history.tokens[-options.max_ngram :])
        for length in range(len(matches), options.min_ngram - 1, -1):
            wanted = max(options.draft_length, length + 1)  # so that the match cannot overlap the suffix
            copy = text.read(matches[length - 1][0], wanted)
            if options.short_copies or len(copy) == wanted:
                return copy[: min(options.draft_length, history.max_depth)]
        return []
