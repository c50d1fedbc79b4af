"""Limits on a prompt file. They are far above real use, and turn a wrong file into an error before memory runs out."""

from outrider.platform.core.errors import InputError
from outrider.platform.requests.messages import Message, check_characters, read_messages, text_length

MAX_FILE_BYTES = 1 << 30  # after decompression
MAX_PROMPTS = 5_000_000
MAX_PROMPT_LENGTH = 10_000_000  # characters, or token ids
MAX_NESTING = 200


def checked_messages(messages: object) -> list[Message]:
    """Validates a chat as the server does, and checks its length."""
    chat = read_messages(messages)
    check_length(text_length(chat), "The conversation")
    return chat


def checked_text(text: str, what: str) -> str:
    """Returns `text`, after checking its length and that it has no character that a tokenizer cannot take."""
    check_length(len(text), what)
    check_characters(text, what)
    return text


def check_length(length: int, what: str) -> None:
    if length > MAX_PROMPT_LENGTH:
        raise InputError(f"{what} has length {length:,}, over the limit of {MAX_PROMPT_LENGTH:,}. Shorten it.")
