"""A request's messages and tools, as a model's chat template takes them."""

import inspect
import json
from collections.abc import Mapping
from functools import cache
from itertools import groupby
from typing import Any

from outrider.platform.core.errors import InputError
from outrider.platform.requests.chat_format import HERMES, ChatFormat
from outrider.platform.requests.messages import Message

TOOLS_PROMPT = """You can call these functions:
{tools}

To call one, write:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>
Its result will come back between <tool_response> and </tool_response>. If no function helps, just answer."""


def check_template_kwargs(switches: Mapping[str, Any]) -> None:
    if switches and (reserved := _reserved_names().intersection(switches)):
        problem = f"chat_template_kwargs takes only the template's own switches, and {min(reserved)} is not one."
        raise InputError(problem, key=("chat_template_kwargs",))


def template_input(dialect: ChatFormat, chat: list[Message], tools: list[Any]) -> tuple[list[Message], dict[str, Any]]:
    """The messages to give a model's chat template, and the keyword arguments that show it the tools."""
    chat = [_with_parsed_calls(message, dialect) for message in chat]
    if not dialect.supports_tools:
        return _in_plain_words(chat, tools, dialect.supports_system), {}
    return chat, {"tools": tools} if tools else {}


@cache
def _reserved_names() -> set[str]:
    """Switches reach the template through these functions, which would take their own arguments from among them."""
    from transformers import PreTrainedTokenizerBase
    from transformers.utils.chat_template_utils import render_jinja_template

    functions = (PreTrainedTokenizerBase.apply_chat_template, render_jinja_template)
    return {"messages"}.union(*(inspect.signature(each).parameters for each in functions))


def _with_parsed_calls(message: Message, dialect: ChatFormat) -> Message:
    """Templates take a call's arguments as an object, and the API holds them as JSON text."""
    calls = [
        call | {"function": call["function"] | {"arguments": _parse_arguments(call["function"]["arguments"], dialect)}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _parse_arguments(text: str, dialect: ChatFormat) -> dict[str, Any] | str:
    """Text that is not a JSON object, as when `max_tokens` cut a call off, is shown to the model as it was written."""
    try:
        arguments = json.loads(text.strip() or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if isinstance(arguments, dict):
        return arguments
    return text if dialect.shows_text_arguments or not dialect.supports_tools else {"raw_arguments": text}


def _in_plain_words(chat: list[Message], tools: list[Any], takes_system: bool) -> list[Message]:
    """For a template that knows no tools: they go in the system prompt, and calls and results in ordinary turns."""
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
        elif takes_system:
            plain.insert(0, {"role": "system", "content": text})
        else:
            plain[0] = plain[0] | {"content": f"{text}\n\n{plain[0]['content']}"}
    return plain


def _with_calls_as_text(message: Message) -> Message:
    calls = [HERMES.render(**call["function"]) for call in message["tool_calls"]]
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"content": "\n".join(filter(None, [message["content"], *calls]))}
