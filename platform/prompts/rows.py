"""What every file format yields, and the column names that they share."""

import functools
import re
from typing import NamedTuple

CHAT_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = (*CHAT_COLUMNS, "turns", "prompt", "question", "instruction", "text")  # the first present wins
REQUEST_COLUMNS = ("request", "body")  # outermost first: a request may hold a body
ID_COLUMNS = ("id", "question_id", "task_id", "custom_id", "prompt_id", "request_id", "uid")


class Row(NamedTuple):
    where: str
    value: object


@functools.lru_cache(maxsize=1024)
def column_name(header: str) -> str:
    """One spelling for " Max Tokens", "maxTokens" and "max-tokens"."""
    return re.sub(r"[\s_-]+|(?<=[a-z])(?=[A-Z])", "_", header.strip()).lower()


def wanted_columns(column: str | None) -> set[str]:
    """The names that mark a header or an object as holding prompts."""
    return {column} if column else {*PROMPT_COLUMNS, *REQUEST_COLUMNS}


def no_prompt_column(found: list[str], column: str | None) -> str:
    """The message for a row or a header that lacks the prompt."""
    shown = ", ".join(repr(name[:40]) for name in found[:30]) or "none"
    missing = f"There is no column {column!r}" if column else f"There is no prompt column ({', '.join(PROMPT_COLUMNS)})"
    return f"{missing}. Columns found: {shown}. Pick one with --column NAME."
