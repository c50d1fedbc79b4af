"""Encodes and decodes a long text in parts, with the same result as for the whole text.

Given a whole text, the tokenizers library takes about 400 bytes for each character, and cannot be interrupted.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from outrider.platform.core.cancellation import raise_if_cancelled

if TYPE_CHECKING:
    from tokenizers import Tokenizer

WINDOW_CHARS = 16_384  # characters that are encoded at a time

_OVERLAP = 1024  # characters that neighbouring windows share
_MARGIN = 256  # characters at either end of the overlap, whose tokens may depend on where a window ends
_SHIFTS = 128  # starts that are tried for the next window
_SLICE = 4096  # ids that are decoded at a time
_CUTS = 64  # ends that are tried for a slice
_CHARACTER_TOKENS = 4  # the most that one character is split into


class _Window(NamedTuple):
    ids: list[int]
    starts: list[int]  # each token's offset in the whole text

    def between(self, start: int, stop: int) -> "_Window":
        tokens = slice(bisect_left(self.starts, start), bisect_left(self.starts, stop))
        return _Window(self.ids[tokens], self.starts[tokens])


def encode_in_windows(tokenizer: "Tokenizer", text: str, special_tokens: bool) -> list[int]:
    """Encodes overlapping windows, and joins them where their tokens agree. A window that agrees nowhere is widened."""
    before, after = _added_around(tokenizer) if special_tokens else ([], [])
    ids, shared = before, dict[int, int]()  # equal ids share one object, which saves four fifths of the memory
    start, done, width = 0, 0, WINDOW_CHARS
    while done < len(text):
        raise_if_cancelled()
        window = _encode(tokenizer, text, start, stop := start + width)
        if stop >= len(text):
            cut = len(text) + 1
        elif (following := _next_start(tokenizer, text, window, stop)) is not None:
            start, cut, width = following, stop - _OVERLAP // 2, WINDOW_CHARS
        else:
            width *= 2
            continue
        ids += (shared.setdefault(id, id) for id in window.between(done, cut).ids)
        done = cut
    ids += after
    return ids


def _encode(tokenizer: "Tokenizer", text: str, start: int, stop: int) -> _Window:
    [encoding] = tokenizer.encode_batch([text[start:stop]], add_special_tokens=False)  # `encode` would hold the GIL
    return _Window(encoding.ids, [start + offset for offset, _ in encoding.offsets])


def _next_start(tokenizer: "Tokenizer", text: str, window: _Window, stop: int) -> int | None:
    """Where the next window can start. In a run of one character the tokens depend on that, so several are tried."""
    compared = stop - _OVERLAP + _MARGIN, stop - _MARGIN
    expected, overlap = window.between(*compared), window.between(stop - _OVERLAP, compared[0])
    if not expected.ids or not overlap.ids:
        return None
    starts = range(overlap.starts[0], overlap.starts[0] - _SHIFTS, -1)
    return next((at for at in starts if _encode(tokenizer, text, at, stop).between(*compared) == expected), None)


def _added_around(tokenizer: "Tokenizer") -> tuple[list[int], list[int]]:
    """The special tokens that go before and after any text."""
    encoding = tokenizer.encode("a")
    own = [at for at, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else (encoding.ids, [])


def decode_in_slices(decode: Callable[[Sequence[int]], str], ids: Sequence[int]) -> Iterator[str]:
    """Decodes slices that end at whole characters. Each follows the end of the one before, to keep a leading space."""
    start, context = 0, 0
    while start < len(ids):
        raise_if_cancelled()
        stop, next_context = _next_cut(decode, ids, start + _SLICE)
        yield decode(ids[start - context : stop])[len(decode(ids[start - context : start])) :]
        start, context = stop, next_context


def _next_cut(decode: Callable[[Sequence[int]], str], ids: Sequence[int], earliest: int) -> tuple[int, int]:
    """A position that follows a whole character, and how many tokens before it decode to whole characters."""
    for cut in range(earliest, earliest + _CUTS):
        if cut >= len(ids):
            return len(ids), 0
        for context in range(1, _CHARACTER_TOKENS + 1):
            if (text := decode(ids[cut - context : cut])) and "\ufffd" not in text:
                return cut, context
    return earliest, 0  # these bytes are not text
