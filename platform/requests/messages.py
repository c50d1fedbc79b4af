"""Checks and normalises the messages of a chat, so that a chat template and a tokenizer can take them."""

import json
import re
import reprlib
from typing import Any

from outrider.platform.core.errors import InputError

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def read_messages(messages: object) -> list[Message]:
    """Converts a chat in OpenAI's or ShareGPT's layout to messages with a `role` and a string `content`.

    A message keeps its `name`, `tool_calls`, `tool_call_id` and reasoning. A call's arguments are JSON text.
    """
    if not isinstance(messages, (list, tuple)) or not messages:
        raise InputError(
            f'A conversation is a list such as [{{"role": "user", "content": "Hello"}}], not {reprlib.repr(messages)}.'
        )
    chat = [_message(message, f"Message {number}") for number, message in enumerate(messages, 1)]
    if not any(message["content"].strip() or "tool_calls" in message for message in chat):
        raise InputError("Every message of the conversation is empty. Give it some text.")
    return chat


def text_length(chat: list[Message]) -> int:
    """The characters in the contents of the messages and in the arguments of their tool calls."""
    arguments = (call["function"]["arguments"] for message in chat for call in message.get("tool_calls", ()))
    return sum(len(message["content"]) for message in chat) + sum(map(len, arguments))


def check_characters(text: str, what: str) -> None:
    """Refuses NUL and lone surrogates, which tokenizers and terminals cannot handle."""
    if found := _NOT_TEXT.search(text):
        kind = "a NUL" if found[0] == "\0" else "half of a surrogate pair"
        raise InputError(f"{what} has {kind} (\\u{ord(found[0]):04x}) at character {found.start() + 1}. Remove it.")


def _message(given: object, what: str) -> Message:
    if not isinstance(given, dict):
        raise InputError(f"{what} is {reprlib.repr(given)}. Give an object with 'role' and 'content'.")
    speaker = given.get("role") or given.get("from")
    role = _ROLES.get(speaker.strip().lower()) if isinstance(speaker, str) else None
    if role is None:
        raise InputError(f"{what} has the role {reprlib.repr(speaker)}. Use system, user, assistant or tool.")
    if given.get("audio"):
        raise InputError(f"{what} has audio. Only text is supported: remove it.")
    message: Message = {"role": role, "content": _content(given, role, what)}
    message |= {key: given[key] for key in ("name", "tool_call_id") if isinstance(given.get(key), str)}
    if isinstance(reasoning := given.get("reasoning") or given.get("reasoning_content"), str):
        message |= {"reasoning": reasoning, "reasoning_content": reasoning}  # templates differ in which they read
    older_call = given.get("function_call")
    if calls := given.get("tool_calls") or (older_call and [{"function": older_call}]):
        if role != "assistant" or not isinstance(calls, list):
            raise InputError(f"{what} has tool_calls, which must be a list, in a message of the assistant.")
        message["tool_calls"] = [_tool_call(call, what) for call in calls]
    # A copy of each of many short messages would double their memory.
    return given if given == message and list(given) == ["role", "content"] else message


def _content(given: dict[str, Any], role: str, what: str) -> str:
    content = next((given[key] for key in ("content", "value", "refusal") if given.get(key) is not None), None)
    if content is None and role == "assistant":
        return ""
    if isinstance(content, list):
        content = "\n".join(_part(part, what) for part in content)
    if not isinstance(content, str):
        raise InputError(f"{what} has the content {reprlib.repr(content)}. Give a string or a list of text parts.")
    check_characters(content, what)
    return content


def _part(part: object, what: str) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, dict) else type(part).__name__
    if isinstance(part, dict) and kind in (*_TEXT_PARTS, "refusal"):
        text = part.get("refusal" if kind == "refusal" else "text")
        if isinstance(text, str):
            return text
    raise InputError(f"{what} has a part of type {reprlib.repr(kind)} with no text. Only text is supported: remove it.")


def _tool_call(given: object, what: str) -> dict[str, Any]:
    call = given if isinstance(given, dict) else {}
    function = call.get("function")
    if (
        call.get("type") not in (None, "function")
        or not isinstance(call.get("id"), str | None)
        or not isinstance(function, dict)
        or not isinstance(function.get("name"), str)
        or not isinstance(arguments := function.get("arguments"), str | dict | None)
    ):
        raise InputError(
            f"{what} has the tool call {reprlib.repr(given)}. Give one such as "
            '{"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}.'
        )
    text = json.dumps(arguments, ensure_ascii=False, default=str) if isinstance(arguments, dict) else arguments or ""
    return {"id": call.get("id"), "type": "function", "function": {"name": function["name"], "arguments": text}}
