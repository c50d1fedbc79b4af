"""The conversations and texts of a prompt file, checked as a request's are, and for their length."""

from outrider.platform.errors import InputError
from outrider.platform.prompts import limits
from outrider.platform.requests.messages import Message, check_characters, read_messages, text_length


def conversation(messages: object) -> list[Message]:
    """The chat as `read_messages` gives it, unless it is too long."""
    chat = read_messages(messages)
    check_length(text_length(chat), "The conversation")
    return chat


def is_message(value: object) -> bool:
    return isinstance(value, dict) and (
        ("role" in value and "content" in value) or ("from" in value and "value" in value)
    )


def checked_text(text: str, what: str) -> str:
    """`text`, unless it is too long or holds a character that tokenizers and terminals choke on."""
    check_length(len(text), what)
    check_characters(text, what)
    return text


def check_length(length: int, what: str) -> None:
    if length > limits.MAX_PROMPT_LENGTH:
        raise InputError(f"{what} has length {length:,}, over the limit of {limits.MAX_PROMPT_LENGTH:,}. Shorten it.")
