"""The models that write a search's steps, and how one's text becomes the other's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from outrider.platform.prompts.worded import Worded
from outrider.platform.sampling import SamplingParams
from outrider.platform.text import TextStream

if TYPE_CHECKING:
    from outrider.platform.models.checkpoint import Checkpoint
    from outrider.platform.tokenizer import Tokenizer

_BROKEN = "\ufffd"
_CHARACTER_TOKENS = 4  # at most, since UTF-8 has so many bytes for one


@dataclass(frozen=True)
class Voice:
    """A model, as far as a search must know it."""

    checkpoint: "Checkpoint"
    tokenizer: "Tokenizer"
    window: int
    shares_ids: bool = True  # with the target
    flops: float = 0.0  # for each token, once it is loaded

    def prompt(self, ids: list[int], target: "Voice") -> list[int]:
        """The target's prompt as this model would be given it alone."""
        if self is not target and isinstance(ids, Worded) and self.tokenizer.has_chat_template:
            return self.tokenizer.encode_chat(ids.messages, ids.switches)
        return ids if self._reads(ids, target) else self.tokenizer.encode(target.tokenizer.decode(ids))

    def spell(self, prompt: Sequence[int], reply: Sequence[int], params: SamplingParams) -> tuple[str, bool]:
        """A reply's text, and whether it has stopped. Until it has, half a character at its end is left out."""
        stream = TextStream.for_reply(self.tokenizer, prompt, params.stops)
        closed = not params.ignore_eos and reply[-1] in self.tokenizer.end_ids
        text = stream.extend(reply[:-1] if closed else reply) + stream.flush()
        return (text, True) if closed or stream.stopped else (text.rstrip(_BROKEN), False)

    def passage(self, before: Sequence[int], ids: Sequence[int], ended: bool) -> tuple[Sequence[int], str]:
        """A step that must cross to another tokenizer, and its text. Half a character waits for the next step."""
        decode, closed = self.tokenizer.decode, ended and ids[-1] in self.tokenizer.end_ids
        if not ended:
            cuts = range(len(ids), max(0, len(ids) - _CHARACTER_TOKENS), -1)
            ids = next((ids[:cut] for cut in cuts if not decode(ids[:cut]).endswith(_BROKEN)), ids)
        return ids, TextStream(decode, before, ()).extend(ids[:-1] if closed else ids)

    def retell(self, ids: Sequence[int], text: str, writer: "Voice", ended: bool) -> list[int]:
        """Another model's step. If it `ended` the reply, the last of `ids` may be that model's end token."""
        closed = ended and ids[-1] in writer.tokenizer.end_ids
        body = ids[:-1] if closed else ids
        own = list(body) if self._reads(body, writer) else self._encode_onward(text)
        if not closed:
            return own
        ends = self.tokenizer.end_ids
        return [*own, *([ids[-1]] if writer.shares_ids == self.shares_ids and ids[-1] in ends else sorted(ends)[:1])]

    def _encode_onward(self, text: str) -> list[int]:
        """As in the middle of a reply. SentencePiece puts a space before a text that it is given alone."""
        line, alone, joined = (self.tokenizer.encode(each, special_tokens=False) for each in ("\n", text, f"\n{text}"))
        spoilt = self.tokenizer.decode(line + alone) != self.tokenizer.decode(joined)
        return joined[len(line) :] if spoilt and joined[: len(line)] == line else alone

    def _reads(self, ids: Sequence[int], other: "Voice") -> bool:
        return self.shares_ids == other.shares_ids and max(ids, default=0) < self.checkpoint.vocabulary
