"""The models that write a search's steps, and how one's text becomes the other's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from outrider.platform.prompts.prompt import TokenizedChat
from outrider.platform.sampling.params import SamplingParams
from outrider.platform.text.detokenizer import IncrementalDetokenizer

if TYPE_CHECKING:
    from outrider.platform.checkpoints.checkpoint import Checkpoint
    from outrider.platform.text.tokenizer import Tokenizer

_BROKEN = "\ufffd"
_CHARACTER_TOKENS = 4  # at most, since UTF-8 has so many bytes for one


@dataclass(frozen=True)
class GeneratorInfo:
    """A model, as far as a search must know it."""

    checkpoint: "Checkpoint"
    tokenizer: "Tokenizer"
    max_model_len: int
    shares_ids: bool = True  # with the target
    flops_per_token: float = 0.0  # for each token, once it is loaded

    def encode_prompt(self, ids: list[int], target: "GeneratorInfo") -> list[int]:
        """The target's prompt as this model would be given it alone."""
        if self is not target and isinstance(ids, TokenizedChat) and self.tokenizer.has_chat_template:
            return self.tokenizer.encode_chat(ids.messages, ids.template_kwargs)
        return ids if self._reads(ids, target) else self.tokenizer.encode(target.tokenizer.decode(ids))

    def detokenize_reply(self, prompt: Sequence[int], reply: Sequence[int], params: SamplingParams) -> tuple[str, bool]:
        """A reply's text, and whether it has stopped. Until it has, half a character at its end is left out."""
        stream = IncrementalDetokenizer.for_reply(self.tokenizer, prompt, params.stop_strings)
        closed = not params.ignore_eos and reply[-1] in self.tokenizer.eos_token_ids
        text = stream.extend(reply[:-1] if closed else reply) + stream.flush()
        return (text, True) if closed or stream.stopped else (text.rstrip(_BROKEN), False)

    def detokenize_step(self, before: Sequence[int], ids: Sequence[int], ended: bool) -> tuple[Sequence[int], str]:
        """A step that must cross to another tokenizer, and its text. Half a character waits for the next step."""
        decode, closed = self.tokenizer.decode, ended and ids[-1] in self.tokenizer.eos_token_ids
        if not ended:
            cuts = range(len(ids), max(0, len(ids) - _CHARACTER_TOKENS), -1)
            ids = next((ids[:cut] for cut in cuts if not decode(ids[:cut]).endswith(_BROKEN)), ids)
        return ids, IncrementalDetokenizer(decode, before, ()).extend(ids[:-1] if closed else ids)

    def retokenize(self, ids: Sequence[int], text: str, writer: "GeneratorInfo", ended: bool) -> list[int]:
        """Another model's step. If it `ended` the reply, the last of `ids` may be that model's end token."""
        closed = ended and ids[-1] in writer.tokenizer.eos_token_ids
        body = ids[:-1] if closed else ids
        own = list(body) if self._reads(body, writer) else self._encode_onward(text)
        if not closed:
            return own
        ends = self.tokenizer.eos_token_ids
        return [*own, *([ids[-1]] if writer.shares_ids == self.shares_ids and ids[-1] in ends else sorted(ends)[:1])]

    def _encode_onward(self, text: str) -> list[int]:
        """As in the middle of a reply. SentencePiece puts a space before a text that it is given alone."""
        line, alone, joined = (self.tokenizer.encode(each, special_tokens=False) for each in ("\n", text, f"\n{text}"))
        spoilt = self.tokenizer.decode(line + alone) != self.tokenizer.decode(joined)
        return joined[len(line) :] if spoilt and joined[: len(line)] == line else alone

    def _reads(self, ids: Sequence[int], other: "GeneratorInfo") -> bool:
        return self.shares_ids == other.shares_ids and max(ids, default=0) < self.checkpoint.vocab_size
