"""Conversations and text, checked for what a chat template and a tokenizer can take."""

import re
import reprlib

from outrider.platform.errors import InputError
from outrider.platform.prompts import limits

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def conversation(messages: object) -> list[dict[str, str]]:
    """One chat, in OpenAI's or ShareGPT's layout, as messages with a `role` and a plain string `content`."""
    if not isinstance(messages, (list, tuple)) or not messages:
        raise InputError(
            f'A conversation is a list such as [{{"role": "user", "content": "Hello"}}], not {reprlib.repr(messages)}.'
        )
    chat = [_message(message, f"Message {number}") for number, message in enumerate(messages, 1)]
    check_length(sum(len(message["content"]) for message in chat), "The conversation")
    if not any(message["content"].strip() for message in chat):
        raise InputError("Every message of the conversation is empty. Give it some text.")
    return chat


def is_message(value: object) -> bool:
    return isinstance(value, dict) and (
        ("role" in value and "content" in value) or ("from" in value and "value" in value)
    )


def checked_text(text: str, what: str) -> str:
    """`text`, unless it is too long or holds a character that tokenizers and terminals choke on."""
    check_length(len(text), what)
    if found := _NOT_TEXT.search(text):
        kind = "a NUL" if found[0] == "\0" else "half of a surrogate pair"
        raise InputError(f"{what} has {kind} (\\u{ord(found[0]):04x}) at character {found.start() + 1}. Remove it.")
    return text


def check_length(length: int, what: str) -> None:
    if length > limits.MAX_PROMPT_LENGTH:
        raise InputError(f"{what} has length {length:,}, over the limit of {limits.MAX_PROMPT_LENGTH:,}. Shorten it.")


def _message(message: object, what: str) -> dict[str, str]:
    if not isinstance(message, dict):
        raise InputError(f"{what} is {reprlib.repr(message)}. Give an object with 'role' and 'content'.")
    speaker = message.get("role") or message.get("from")
    role = _ROLES.get(speaker.strip().lower()) if isinstance(speaker, str) else None
    if role is None:
        raise InputError(f"{what} has the role {reprlib.repr(speaker)}. Use system, user, assistant or tool.")
    if message.get("tool_calls") or message.get("function_call"):
        raise InputError(f"{what} is a tool call, and only text is supported. Write the call as its 'content'.")
    content = message.get("content")
    if content is None:
        content = message.get("value")
    if isinstance(content, list):
        content = "\n".join(_part(part, what) for part in content)
    if not isinstance(content, str):
        raise InputError(f"{what} has the content {reprlib.repr(content)}. Give a string or a list of text parts.")
    return {"role": role, "content": checked_text(content, what)}


def _part(part: object, what: str) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, dict) and part.get("type", "text") in _TEXT_PARTS and isinstance(part.get("text"), str):
        return part["text"]
    kind = part.get("type") if isinstance(part, dict) else type(part).__name__
    raise InputError(f"{what} has a part of type {reprlib.repr(kind)} with no text. Only text is supported: remove it.")
