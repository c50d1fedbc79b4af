"""Adaptive n-gram parallel decoding: a multi-level n-gram model of the prompt and the reply drafts a chain."""

from dataclasses import dataclass

from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.drafter import DrafterContext, History, ModelFreeDrafter, Sync
from outrider.pipelines.speculative.retrieval.ngram import MAX_CONTEXTS, MAX_SUCCESSORS, NgramModel
from outrider.pipelines.speculative.tree import Tree
from outrider.platform.settings.schema import Checked, option


@dataclass(frozen=True)
class Options(Checked):
    """The options of `anpd`."""

    draft_length: int = option(7, "The most tokens drafted in a round (the paper's K)", low=1, high=256, search=(1, 16))
    ngram: int = option(5, "The highest n-gram order (the paper's N)", low=2, high=16, search=(2, 6))


class AnpdDrafter(ModelFreeDrafter):
    """Drafts a chain from an n-gram model of the request's own text."""

    def __init__(self, options: Options, context: DrafterContext) -> None:
        super().__init__()
        self._options = options
        self._models: dict[History, NgramModel] = self.per_request(lambda: NgramModel(options.ngram))

    def observe(self, history: History, sync: Sync) -> None:
        self._models[history].add_text(history.tokens, sync.keep_length)

    def draft_one(self, history: History) -> Tree:
        """Takes the most frequent successor at each step. A tie goes to the most recent."""
        model, recent, drafted = self._models[history], history.tokens[-self._options.ngram :], list[int]()
        while len(drafted) < min(self._options.draft_length, history.max_depth):
            if not (counts := model.successor_counts(recent + drafted)):
                break
            drafted.append(max(reversed(counts), key=counts.__getitem__))
        return Tree.chain(drafted)


register_speculative(
    name="anpd",
    summary="Drafts each token from the longest n-gram context that has occurred in the request's own text.",
    paper="Ou et al., Lossless Acceleration of Large Language Model via Adaptive N-gram Parallel Decoding",
    deviations="A draft ends where no order has an entry, and is not padded. A request keeps its latest "
    f"{MAX_CONTEXTS:,} contexts, with {MAX_SUCCESSORS} successors each.",
    options=Options,
    drafter=AnpdDrafter,
)
