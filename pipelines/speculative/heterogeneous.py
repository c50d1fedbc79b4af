"""A drafter whose model has a tokenizer of its own. It drafts a sequence that shadows the target's."""

from itertools import takewhile

from outrider.pipelines.speculative.draft_model import DraftModel
from outrider.pipelines.speculative.drafter import Drafter, History, Resources
from outrider.pipelines.speculative.shaped import Shape, ShapedDrafter
from outrider.pipelines.speculative.translation import Intersected, Retokenized, continuing, shared_tokens, spelled
from outrider.pipelines.speculative.tree import Tree
from outrider.platform.errors import InputError
from outrider.platform.models.checkpoint import Checkpoint
from outrider.platform.sampling import Sampler, SamplingParams
from outrider.platform.tokenizer import Tokenizer


class Heterogeneous(Drafter):
    def __init__(self, resources: Resources, shape: Shape, intersects: bool) -> None:
        super().__init__()
        assert resources.model and resources.config
        target, draft = Checkpoint(resources.config.model_source), Checkpoint(resources.config.draft_source)
        for checkpoint in (target, draft):
            if checkpoint.stock_tokenizer is None:
                raise InputError(f"{checkpoint.name} has no tokenizer files, which translation needs. Add them.")
        self._target, self._drafter, self._vocabulary = Tokenizer(target), Tokenizer(draft), resources.vocabulary
        self._shared = shared_tokens(target, draft) if intersects else {}
        if intersects and not self._shared:
            raise InputError(f"{draft.name} and {target.name} share no token. Set bridge=string.")
        self.model = (
            Intersected(resources.model, self._shared, resources.vocabulary)
            if intersects
            else DraftModel(resources.model, resources.model.vocabulary)
        )
        self._chains = ShapedDrafter(self.model, shape, choices=1)
        self._shadows: dict[History, tuple[History, Retokenized]] = {}

    def draft(self, histories: list[History]) -> list[Tree]:
        shadows, trees = [self._shadow(history) for history in histories], []
        for history, shadow, chain in zip(histories, shadows, self._chains.draft(shadows), strict=True):
            history.computed, shadow.computed = shadow.computed, 0
            trees.append(Tree.chain(self._translated(chain.tokens)[: history.max_depth]))
        return trees

    def read_ahead(self, history: History) -> None:
        shadow = self._shadow(history)
        if history.read_to is not None:  # the same share of the prompt, in the draft model's tokens
            shadow.read_to = history.read_to * len(shadow.tokens) // len(history.tokens)
        self.model.read_ahead(shadow)

    def forget(self, history: History, finished: bool) -> None:
        if history in self._shadows:
            shadow, _ = self._shadows.pop(history)
            self.model.forget(shadow, finished)
            if isinstance(self.model, Intersected):
                del self.model.originals[shadow]

    def _shadow(self, history: History) -> History:
        if history not in self._shadows:
            shadow = History(Sampler(SamplingParams(cache_salt=history.sampler.params.cache_salt), 0, 0, 0))
            self._shadows[history] = shadow, Retokenized(self._target, self._drafter)
            if isinstance(self.model, Intersected):
                self.model.originals[shadow] = history
        shadow, retokenized = self._shadows[history]
        self.model.rewrite(shadow, tokens := retokenized(history.tokens))
        shadow.max_depth = history.max_depth if tokens and not retokenized.is_mid_character else 0
        return shadow

    def _translated(self, drafted: list[int]) -> list[int]:
        if self._shared:
            return [self._shared[token] for token in drafted]
        text = spelled(self._drafter, drafted).decode(errors="replace").partition("\ufffd")[0]
        return list(takewhile(lambda token: token < self._vocabulary, continuing(self._target, text)))
