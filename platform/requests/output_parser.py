"""Splits a streamed reply into reasoning, content and tool calls, with the same result however it is chunked."""

import secrets
import string
from collections.abc import Callable, Collection, Sequence
from typing import Any

from outrider.platform.requests.chat_format import END_THINK, THINK, ReasoningState, ToolCallFormat

Delta = dict[str, Any]

_ID_ALPHABET, _ID_LENGTH = string.ascii_letters + string.digits, 9  # Mistral's templates take only such ids


class ChatOutputParser:
    """An incremental parser for one reply.

    Each state is a method that consumes what it can of the unread text, and returns whether the state has changed.
    """

    def __init__(self, reasoning: ReasoningState, call_format: ToolCallFormat, names: Sequence[str]) -> None:
        self.num_calls = 0
        self._call_format, self._names = call_format, names
        self._heads = {call_format.first_head(name): name for name in names}
        states = {"no": self._content, "maybe": self._opening, "begun": self._reasoning}
        self._state: Callable[[], bool] = states[reasoning]
        self._trims = reasoning == "begun"  # the whitespace after a marker belongs to the marker
        self._unread, self._is_last = "", False
        self._delta: Delta = {}
        self._depth, self._in_string, self._escaped = 0, False, False

    @property
    def has_whole_calls(self) -> bool:
        return bool(self.num_calls) and not self._depth

    def parse(self, text: str, is_last: bool) -> Delta:
        self._unread += text
        self._is_last, self._delta = is_last, {}
        while self._state():
            pass
        return self._delta

    def _opening(self) -> bool:
        start = self._unread.lstrip()
        if start.startswith(THINK):
            self._unread, self._state, self._trims = start.removeprefix(THINK), self._reasoning, True
        elif THINK.startswith(start) and not self._is_last:
            return False
        else:
            self._state = self._content
        return True

    def _reasoning(self) -> bool:
        if not self._emit_until("reasoning", [END_THINK]):
            return False
        self._state, self._trims = self._content, True
        return True

    def _content(self) -> bool:
        if self._heads and not self._call_format.follows_text:
            start = self._unread.lstrip()
            if not any(head.startswith(start[: len(head)]) for head in self._heads):
                self._heads = {}
        return self._begin_call(self._emit_until("content", self._heads))

    def _between_calls(self) -> bool:
        return self._begin_call(self._emit_until(None, self._heads))

    def _begin_call(self, head: str | None) -> bool:
        if head is None:
            return False
        id = "".join(secrets.choice(_ID_ALPHABET) for _ in range(_ID_LENGTH))
        call: Delta = {"index": self.num_calls, "id": id, "type": "function"}
        call["function"] = {"name": self._heads[head], "arguments": ""}
        self._delta.setdefault("tool_calls", []).append(call)
        self._heads = {(self._call_format.between or "") + self._call_format.head % name: name for name in self._names}
        self._state = self._arguments
        self.num_calls += 1
        return True

    def _arguments(self) -> bool:
        if not self._unread:
            return False
        end = self._end_of_object()
        calls = self._delta.setdefault("tool_calls", [{"index": self.num_calls - 1, "function": {"arguments": ""}}])
        calls[-1]["function"]["arguments"] += self._unread[:end]
        self._unread = self._unread[end:] if end else ""
        if end:
            self._state = self._between_calls
        return bool(end)

    def _end_of_object(self) -> int | None:
        for length, character in enumerate(self._unread, 1):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = character == "\\" and not self._escaped
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return length
        return None

    def _emit_until(self, field: str | None, markers: Collection[str]) -> str | None:
        """Gives `field` the text before the first marker, and returns that marker. A partial marker is held back."""
        text = self._unread.lstrip() if self._trims else self._unread
        self._trims = self._trims and not text
        at, found = min(((at, marker) for marker in markers if (at := text.find(marker)) >= 0), default=(0, None))
        if found:
            emitted, self._unread = text[:at].rstrip(), text[at + len(found) :]
        else:
            emitted = text if self._is_last or not markers else text[: _partial_marker_start(text, markers)].rstrip()
            self._unread = text[len(emitted) :]
        if emitted and field:
            self._delta[field] = emitted
        return found


def _partial_marker_start(text: str, markers: Collection[str]) -> int:
    initials = {marker[0] for marker in markers}
    starts = (at for at, character in enumerate(text) if character in initials)
    return next((at for at in starts if any(marker.startswith(text[at:]) for marker in markers)), len(text))
