"""Bounds far above real use, so that a wrong or hostile file ends in a message and not in exhausted memory.

The conversations and texts of a prompt file, checked as a request's are, and for their length.
"""

from outrider.platform.core.errors import InputError
from outrider.platform.requests.messages import Message, check_characters, read_messages, text_length

MAX_FILE_BYTES = 1 << 30  # after decompression
MAX_PROMPTS = 5_000_000
MAX_PROMPT_LENGTH = 10_000_000  # characters, or token ids
MAX_NESTING = 200


def checked_messages(messages: object) -> list[Message]:
    """The chat as `read_messages` gives it, unless it is too long."""
    chat = read_messages(messages)
    check_length(text_length(chat), "The conversation")
    return chat


def checked_text(text: str, what: str) -> str:
    """`text`, unless it is too long or holds a character that tokenizers and terminals choke on."""
    check_length(len(text), what)
    check_characters(text, what)
    return text


def check_length(length: int, what: str) -> None:
    if length > MAX_PROMPT_LENGTH:
        raise InputError(f"{what} has length {length:,}, over the limit of {MAX_PROMPT_LENGTH:,}. Shorten it.")
