"""Token ids to text, a token at a time, holding back only what is not yet certain."""

from collections.abc import Callable, Sequence

_BROKEN = "\ufffd"
_LOOK_BEHIND = 4  # tokens before the new ones, which tell a decoder whether a word's leading space stays


class TextStream:
    """The pieces that `push` and `flush` return add up to the reply, cut before its first stop string."""

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._decode, self._stops = decode, stops
        self._window = list(prompt[-_LOOK_BEHIND:])  # the tokens that are decoded together
        self._read = len(decode(self._window).rstrip(_BROKEN))  # characters of the window that are accounted for
        self._held = ""  # could still become a stop string
        self.stopped = False

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(_BROKEN)  # the rest of a character may come with the next token
        fresh, self._read = whole[self._read :], max(self._read, len(whole))
        if whole == text and len(self._window) > 2 * _LOOK_BEHIND:
            self._slide()
        return self._release(fresh)

    def flush(self) -> str:
        """What is still held when the reply ends for another reason."""
        if self.stopped:
            return ""
        released = self._release(self._decode(self._window)[self._read :])
        return released if self.stopped else released + self._held

    def _slide(self) -> None:
        """Shortens the window, but only to one that starts with a whole character and still holds some text."""
        for length in range(_LOOK_BEHIND, 2 * _LOOK_BEHIND + 1):
            text = self._decode(self._window[-length:])
            if text and not text.startswith(_BROKEN):
                self._window, self._read = self._window[-length:], len(text)
                return

    def _release(self, fresh: str) -> str:
        text = self._held + fresh
        if matches := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(matches)]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        cut = next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]
