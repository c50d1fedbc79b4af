"""How a model writes its reasoning and its tool calls. Both are found from its chat template."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from outrider.platform.core.errors import InputError
from outrider.platform.requests.messages import Message

if TYPE_CHECKING:
    from outrider.platform.text.tokenizer import Tokenizer

ReasoningState = Literal["no", "maybe", "begun"]  # at the start of a reply

THINK, END_THINK = "<think>", "</think>"
PYTHON_TAG = "<|python_tag|>"  # Llama 3 may put it before a call
_MARKER = re.compile(r"(</?[a-z_]+>|\[[A-Z_]+\])")


@dataclass(frozen=True)
class ToolCallFormat:
    """Calls are `opener lead CALL between CALL ... closer`, where a CALL is `head ARGUMENTS tail`."""

    opener: str
    lead: str
    head: str  # with %s for the function's name
    tail: str
    between: str | None  # None if a turn has only one call
    closer: str = ""
    follows_text: bool = True

    def first_head(self, name: str) -> str:
        return self.opener + self.lead + self.head % name

    def render(self, name: str, arguments: object) -> str:
        """`arguments` are an object, or the text of one that was cut off."""
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return self.first_head(name) + text + self.tail + self.closer


_OBJECT = '{"name": "%s", "arguments": '
HERMES = ToolCallFormat("<tool_call>", "\n", _OBJECT, "}\n</tool_call>", "\n<tool_call>\n")
LLAMA = ToolCallFormat('{"name": "', "", '%s", "parameters": ', "}", None, follows_text=False)
_FORMATS = (
    HERMES,
    LLAMA,
    ToolCallFormat("[TOOL_CALLS]", " [", _OBJECT, "}", ", ", "]"),  # Mistral's three, oldest first
    ToolCallFormat("[TOOL_CALLS]", "[", _OBJECT, "}", ", ", "]"),
    ToolCallFormat("[TOOL_CALLS]", "", "%s[ARGS]", "", "[TOOL_CALLS]"),
)
_ASKING = {"role": "user", "content": "?"}


class ChatFormat:
    def __init__(self, tokenizer: "Tokenizer", template: str, switches: dict[str, Any]) -> None:
        """`template` is the chat template's source, and `switches` are the decoder's `chat_template_kwargs`."""
        self._tokenizer, self._switches = tokenizer, switches
        self.added_ids = self._tokenizer.added_ids
        self.supports_reasoning = THINK in template or END_THINK in template or END_THINK in self.added_ids
        self.supports_system = "SYSTEM TEXT" in self._try([{"role": "system", "content": "SYSTEM TEXT"}, _ASKING])
        native = self._native_format()
        self.supports_tools, self.tool_call_format = native is not None, native or HERMES
        self.shows_text_arguments = "ARGUMENT TEXT" in self._try_call("ARGUMENT TEXT")

    def reasoning_state(self, prompt: str) -> ReasoningState:
        """A template may open the reasoning for the model, or close it to switch it off."""
        end = prompt[-64:].rstrip()
        return (
            "no"
            if not self.supports_reasoning or end.endswith(END_THINK)
            else "begun"
            if end.endswith(THINK)
            else "maybe"
        )

    def split_at_markers(self, text: str) -> list[str | int]:
        """The text in runs, with an id for each marker that is a token of its own."""
        parts: list[str | int] = []
        for part in filter(None, _MARKER.split(text)):
            if part not in self.added_ids and parts and isinstance(parts[-1], str):
                parts[-1] += part
            else:
                parts.append(self.added_ids.get(part, part))
        return parts

    def special_marker_ids(self) -> frozenset[int]:
        """The markers that a reply's text leaves out, since they are special tokens."""
        markers = self.split_at_markers(
            self.tool_call_format.render("", {}) + (THINK + END_THINK if self.supports_reasoning else "")
        )
        return self._tokenizer.special_ids.intersection(markers)

    def _native_format(self) -> ToolCallFormat | None:
        """Has the template write a tool and a call to it, and looks at what comes out."""
        text = self._try_call({"a": 1})
        fitting = (each for each in _FORMATS if each.first_head("probe") + '{"a": 1}' in text)
        return next(fitting, None) if "TOOL TEXT" in text else None

    def _try_call(self, arguments: object) -> str:
        tool = {"name": "probe", "description": "TOOL TEXT", "parameters": {"type": "object", "properties": {}}}
        call = {"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": arguments}}
        messages: list[Message] = [
            _ASKING,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "!", "tool_call_id": call["id"]},
        ]
        return self._try(messages, tools=[{"type": "function", "function": tool}])

    def _try(self, messages: list[Message], **switches: Any) -> str:
        with suppress(InputError):
            return self._tokenizer.render_chat(messages, self._switches | switches)
        return ""
