"""Between two tokenizers: a sequence kept in the drafter's tokens, and a draft model held to the tokens both have.

A drafter whose model has a tokenizer of its own. It drafts a sequence that shadows the target's.
"""

import codecs
from dataclasses import replace
from itertools import takewhile

import numpy as np
import torch

from outrider.pipelines.speculative.drafter import Drafter, DrafterContext, History
from outrider.pipelines.speculative.drafters.draft_model import DraftModelExpander
from outrider.pipelines.speculative.drafters.tree_drafter import TreeDrafter, TreePolicy
from outrider.pipelines.speculative.tree import Node, Tree
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.core.errors import InputError
from outrider.platform.core.model import Model
from outrider.platform.core.segments import OutputSpec, Readout, SamplingMetadata, Segment
from outrider.platform.models.draft.reduced_vocab import ReducedVocab
from outrider.platform.sampling.params import SamplingParams
from outrider.platform.sampling.sampler import Sampler
from outrider.platform.text.tokenizer import Tokenizer

_LOOKBEHIND = 12  # tokens that may be encoded again, in search of the start of a word
_SPELLINGS = str.maketrans({"▁": "Ġ", "\n": "Ċ", "\t": "ĉ"})  # SentencePiece's, as a byte-level vocabulary has them


def tokens_to_bytes(tokenizer: Tokenizer, tokens: list[int]) -> bytes:
    return b"".join(map(tokenizer.token_bytes, tokens))


def encode_continuation(tokenizer: Tokenizer, text: str) -> list[int]:
    """The tokens of `text` in the middle of another. Some tokenizers put a space before the start of a text."""
    wanted = text.encode()
    for before in ("", "\n"):
        tokens = tokenizer.encode(before + text, special_tokens=False)
        for start in range(3 if before else 1):
            if tokens_to_bytes(tokenizer, tokens[start:]) == wanted:
                return tokens[start:]
    return tokenizer.encode(text, special_tokens=False)  # it changes the text, which costs only acceptance


class Retokenizer:
    """Follows one sequence. New text can change how its last word is split, so that word is encoded again."""

    def __init__(self, target: Tokenizer, drafter: Tokenizer) -> None:
        self._target, self._drafter, self._read = target, drafter, 0
        self._decoder, self._tokens = codecs.getincrementaldecoder("utf-8")("replace"), list[int]()

    @property
    def is_mid_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def __call__(self, committed: list[int]) -> list[int]:
        """The drafter's tokens for the whole characters of the target's."""
        text, self._read = self._decoder.decode(tokens_to_bytes(self._target, committed[self._read :])), len(committed)
        if not self._tokens:
            self._tokens = self._drafter.encode(text)
        elif text:
            cut = self._last_word()
            tail = tokens_to_bytes(self._drafter, self._tokens[cut:]).decode(errors="replace")
            self._tokens = self._tokens[:cut] + encode_continuation(self._drafter, tail + text)
        return self._tokens

    def _last_word(self) -> int:
        """Where it starts, with the white space before it. Failing that, a recent character."""
        recent = range(max(0, len(self._tokens) - _LOOKBEHIND), len(self._tokens))
        pieces = {index: self._drafter.token_bytes(self._tokens[index]) for index in recent}
        words = [i for i in recent[1:] if pieces[i][:1].isspace() and not pieces[i - 1][-1:].isspace()]
        characters = (i for i in recent if not b"\x80" <= pieces[i][:1] < b"\xc0")
        return words[-1] if words else next(characters, len(self._tokens))


def shared_token_ids(target: Checkpoint, drafter: Checkpoint) -> dict[int, int]:
    """The target's id for each of the drafter's that it has too."""
    ours, theirs = (
        {name.translate(_SPELLINGS): id for name, id in own.hf_tokenizer.get_vocab().items() if id < own.vocab_size}
        for own in (target, drafter)
    )
    return {theirs[name]: ours[name] for name in sorted(ours.keys() & theirs.keys(), key=ours.__getitem__)}


class SharedVocabExpander(DraftModelExpander):
    """It reads and guesses its own ids, but draws among the shared tokens as the target would, under its noise."""

    def __init__(self, model: Model, shared: dict[int, int], vocabulary: int) -> None:
        super().__init__(model, vocabulary)
        self.originals: dict[History, History] = {}  # the target's sequence for each of its own
        self._shared, self._own = shared, {theirs: ours for ours, theirs in shared.items()}
        self._columns, self._reduced = np.array(list(shared)), ReducedVocab(list(shared.values()), vocabulary)

    def _sampling_metadata(self, history: History, node: Node) -> SamplingMetadata:
        original = self.originals[history]
        return original.sampler.metadata(original.tokens, [self._shared[token] for token in node.path])

    def _forward(self, segments: list[Segment]) -> list[Readout]:
        answers = []
        asked = [
            replace(segment, output_spec=OutputSpec(segment.output_spec.rows, logits=True)) for segment in segments
        ]
        for segment, readout in zip(segments, self._model.run(asked), strict=True):
            assert readout.logits is not None
            logits = torch.from_numpy(readout.logits.numpy(force=True)[:, self._columns])
            answer = self._reduced.expand_output(segment.output_spec, Readout(logits=logits))
            answers.append(replace(answer, tokens=[[self._own.get(id, -1) for id in row] for row in answer.tokens]))
        return answers


class CrossVocabDrafter(Drafter):
    def __init__(self, resources: DrafterContext, shape: TreePolicy, intersects: bool) -> None:
        assert resources.draft_model and resources.config
        target, draft = Checkpoint(resources.config.model_source), Checkpoint(resources.config.draft_source)
        for checkpoint in (target, draft):
            if checkpoint.hf_tokenizer is None:
                raise InputError(f"{checkpoint.name} has no tokenizer files, which translation needs. Add them.")
        self._target, self._drafter, self._vocabulary = Tokenizer(target), Tokenizer(draft), resources.vocab_size
        self._shared = shared_token_ids(target, draft) if intersects else {}
        if intersects and not self._shared:
            raise InputError(f"{draft.name} and {target.name} share no token. Set bridge=string.")
        self.expander = (
            SharedVocabExpander(resources.draft_model, self._shared, resources.vocab_size)
            if intersects
            else DraftModelExpander(resources.draft_model, resources.draft_model.vocab_size)
        )
        super().__init__(self.expander)
        self._chains = TreeDrafter(self.expander, shape, num_candidates=1)
        self._shadows: dict[History, tuple[History, Retokenizer]] = {}

    def draft(self, histories: list[History]) -> list[Tree]:
        shadows, trees = [self._shadow(history) for history in histories], []
        for history, shadow, chain in zip(histories, shadows, self._chains.draft(shadows), strict=True):
            history.num_forward_tokens, shadow.num_forward_tokens = shadow.num_forward_tokens, 0
            trees.append(Tree.chain(self._translated(chain.tokens)[: history.max_depth]))
        return trees

    def prefill(self, history: History) -> None:
        shadow = self._shadow(history)
        if history.read_to is not None:  # the same share of the prompt, in the draft model's tokens
            shadow.read_to = history.read_to * len(shadow.tokens) // len(history.tokens)
        super().prefill(shadow)

    def forget(self, history: History, finished: bool) -> None:
        if history in self._shadows:
            shadow, _ = self._shadows.pop(history)
            super().forget(shadow, finished)
            if isinstance(self.expander, SharedVocabExpander):
                del self.expander.originals[shadow]

    def _shadow(self, history: History) -> History:
        if history not in self._shadows:
            shadow = History(Sampler(SamplingParams(cache_salt=history.sampler.params.cache_salt), 0, 0, 0))
            self._shadows[history] = shadow, Retokenizer(self._target, self._drafter)
            if isinstance(self.expander, SharedVocabExpander):
                self.expander.originals[shadow] = history
        shadow, retokenized = self._shadows[history]
        self.expander.replace_tokens(shadow, tokens := retokenized(history.tokens))
        shadow.max_depth = history.max_depth if tokens and not retokenized.is_mid_character else 0
        return shadow

    def _translated(self, drafted: list[int]) -> list[int]:
        if self._shared:
            return [self._shared[token] for token in drafted]
        text = tokens_to_bytes(self._drafter, drafted).decode(errors="replace").partition("\ufffd")[0]
        return list(takewhile(lambda token: token < self._vocabulary, encode_continuation(self._target, text)))
