"""A model's chat format: how its template takes messages and tools, and how it writes reasoning and tool calls."""

import inspect
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import TYPE_CHECKING, Any, Literal

from outrider.platform.core.errors import InputError
from outrider.platform.requests.messages import Message

if TYPE_CHECKING:
    from outrider.platform.text.tokenizer import Tokenizer

ReasoningState = Literal["no", "maybe", "begun"]  # whether a reply starts inside reasoning, or may open it

THINK, END_THINK = "<think>", "</think>"
PYTHON_TAG = "<|python_tag|>"  # Llama 3 may put it before a call
_MARKER = re.compile(r"(</?[a-z_]+>|\[[A-Z_]+\])")


@dataclass(frozen=True)
class ToolCallFormat:
    """The text around tool calls: `opener lead CALL between CALL ... closer`, with `head ARGUMENTS tail` as a CALL."""

    opener: str
    lead: str
    head: str  # with %s for the function's name
    tail: str
    between: str | None  # None if a turn has only one call
    closer: str = ""
    follows_text: bool = True  # whether the model may write text before its calls

    def first_head(self, name: str) -> str:
        return self.opener + self.lead + self.head % name

    def render(self, name: str, arguments: object) -> str:
        """The text of a single call. `arguments` is an object, or the text of an object that was cut off."""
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
_SYSTEM_TURN, _USER_TURN = {"role": "system", "content": "SYSTEM TEXT"}, {"role": "user", "content": "?"}
TOOLS_PROMPT = """You can call these functions:
{tools}

To call one, write:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>
Its result will come back between <tool_response> and </tool_response>. If no function helps, just answer."""


class ChatFormat:
    """What a model's chat template supports, which is found by rendering sample conversations."""

    def __init__(self, tokenizer: "Tokenizer", template: str, template_kwargs: dict[str, Any]) -> None:
        """`template` is the chat template's source, and `template_kwargs` is the decoder's `chat_template_kwargs`."""
        self._tokenizer, self._template_kwargs = tokenizer, template_kwargs
        self.added_ids = self._tokenizer.added_ids
        self.supports_reasoning = THINK in template or END_THINK in template or END_THINK in self.added_ids
        self.supports_system = "SYSTEM TEXT" in self._try_render([_SYSTEM_TURN, _USER_TURN])
        native = self._native_format()
        self.supports_tools, self.tool_call_format = native is not None, native or HERMES
        self.shows_text_arguments = "ARGUMENT TEXT" in self._try_call("ARGUMENT TEXT")

    def reasoning_state(self, prompt: str) -> ReasoningState:
        """The state at the end of a prompt. A template may open the reasoning, or close it to switch reasoning off."""
        end = prompt[-64:].rstrip()
        if not self.supports_reasoning or end.endswith(END_THINK):
            return "no"
        return "begun" if end.endswith(THINK) else "maybe"

    def render(self, chat: list[Message], tools: list[Any], template_kwargs: dict[str, Any]) -> str:
        """The prompt's text. If the template has no tools, they are described to the model in plain text."""
        chat = [self._with_parsed_calls(message) for message in chat]
        if not self.supports_tools:
            chat, tools = _with_tools_as_text(chat, tools, self.supports_system), []
        return self._tokenizer.render_chat(chat, template_kwargs | ({"tools": tools} if tools else {}))

    def split_at_markers(self, text: str) -> list[str | int]:
        """Splits a text into strings, and a token id for each marker that is a token of its own."""
        parts: list[str | int] = []
        for part in filter(None, _MARKER.split(text)):
            if part not in self.added_ids and parts and isinstance(parts[-1], str):
                parts[-1] += part
            else:
                parts.append(self.added_ids.get(part, part))
        return parts

    def special_marker_ids(self) -> frozenset[int]:
        """The markers that a reply's text leaves out, since they are special tokens."""
        text = self.tool_call_format.render("", {}) + (THINK + END_THINK if self.supports_reasoning else "")
        return self._tokenizer.special_ids.intersection(self.split_at_markers(text))

    def _with_parsed_calls(self, message: Message) -> Message:
        """Templates take a call's arguments as an object, but the API holds them as JSON text."""
        calls = [
            call | {"function": call["function"] | {"arguments": self._parse_arguments(call["function"]["arguments"])}}
            for call in message.get("tool_calls", ())
        ]
        return message | {"tool_calls": calls} if calls else message

    def _parse_arguments(self, text: str) -> dict[str, Any] | str:
        """Text that is not a JSON object, as when `max_tokens` cut a call off, is shown to the model unchanged."""
        with suppress(ValueError, RecursionError):
            if isinstance(arguments := json.loads(text.strip() or "{}"), dict):
                return arguments
        return text if self.shows_text_arguments or not self.supports_tools else {"raw_arguments": text}

    def _native_format(self) -> ToolCallFormat | None:
        """Renders a tool and a call to it, and returns the known format that the text matches."""
        text = self._try_call({"a": 1})
        matching = (each for each in _FORMATS if each.first_head("probe") + '{"a": 1}' in text)
        return next(matching, None) if "TOOL TEXT" in text else None

    def _try_call(self, arguments: object) -> str:
        tool = {"name": "probe", "description": "TOOL TEXT", "parameters": {"type": "object", "properties": {}}}
        call = {"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": arguments}}
        messages: list[Message] = [
            _USER_TURN,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "!", "tool_call_id": call["id"]},
        ]
        return self._try_render(messages, tools=[{"type": "function", "function": tool}])

    def _try_render(self, messages: list[Message], **template_kwargs: Any) -> str:
        with suppress(InputError):
            return self._tokenizer.render_chat(messages, self._template_kwargs | template_kwargs)
        return ""


def check_template_kwargs(template_kwargs: Mapping[str, Any]) -> None:
    if template_kwargs and (reserved := _reserved_names().intersection(template_kwargs)):
        problem = f"chat_template_kwargs takes only the template's own variables, and {min(reserved)} is not one."
        raise InputError(problem, key=("chat_template_kwargs",))


@cache
def _reserved_names() -> set[str]:
    """The parameters of the functions through which `chat_template_kwargs` pass on their way to the template."""
    from transformers import PreTrainedTokenizerBase
    from transformers.utils.chat_template_utils import render_jinja_template

    functions = (PreTrainedTokenizerBase.apply_chat_template, render_jinja_template)
    return {"messages"}.union(*(inspect.signature(each).parameters for each in functions))


def _with_tools_as_text(chat: list[Message], tools: list[Any], supports_system: bool) -> list[Message]:
    """For a template without tools: puts them in the system prompt, and calls and results in ordinary turns."""
    plain: list[Message] = []
    for are_results, run in groupby(chat, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            plain.append({"role": "user", "content": "\n".join(results)})
            continue
        plain += (_with_calls_as_text(message) if "tool_calls" in message else message for message in run)
    if tools:
        text = TOOLS_PROMPT.format(tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
        if plain[0]["role"] == "system":
            plain[0] = plain[0] | {"content": f"{plain[0]['content']}\n\n{text}"}
        elif supports_system:
            plain.insert(0, {"role": "system", "content": text})
        else:
            plain[0] = plain[0] | {"content": f"{text}\n\n{plain[0]['content']}"}
    return plain


def _with_calls_as_text(message: Message) -> Message:
    calls = [HERMES.render(**call["function"]) for call in message["tool_calls"]]
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"content": "\n".join(filter(None, [message["content"], *calls]))}
