"""The row that every file format yields, and the column names that all formats share."""

import functools
import re
from collections.abc import Collection
from typing import Any, NamedTuple


def is_message(value: object) -> bool:
    return isinstance(value, dict) and (value.keys() >= {"role", "content"} or value.keys() >= {"from", "value"})


Fields = dict[str, Any]  # of one row, by `column_name`

CHAT_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = (*CHAT_COLUMNS, "turns", "prompt", "question", "instruction", "text")  # the first present wins
REQUEST_COLUMNS = ("request", "request_body", "body")  # outermost first: a request may hold a body
ANSWER_COLUMNS = ("reference", "answer", "canonical_solution")  # which a data set has, and a log does not
REFERENCE_COLUMNS = (*ANSWER_COLUMNS, "output", "response", "completion")
LIMIT_COLUMNS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens")
ID_COLUMNS = ("id", "question_id", "task_id", "custom_id", "prompt_id", "request_id", "uid")

# The columns of a prompt's and a reply's length in the public traces: Mooncake, Azure, BurstGPT and Vidur.
LENGTH_COLUMNS = {
    "input_length": "output_length",
    "context_tokens": "generated_tokens",
    "request_tokens": "response_tokens",
    "num_prefill_tokens": "num_decode_tokens",
}


class FileRow(NamedTuple):
    """One row of a prompt file: where it is, and its parsed value or its error."""

    where: str
    value: object
    error: str | None = None  # why the row has no value


@functools.lru_cache(maxsize=1024)
def column_name(header: str) -> str:
    """One spelling for " Max Tokens", "maxTokens" and "max-tokens"."""
    return re.sub(r"[\s_-]+|(?<=[a-z])(?=[A-Z])", "_", header.strip()).lower()


def holds_prompts(names: Collection[str], column: str | None) -> bool:
    """Whether a header or an object with these names has a prompt, a request or a trace's lengths."""
    if column:
        return column in names
    return any(name in names for name in (*PROMPT_COLUMNS, *REQUEST_COLUMNS)) or bool(length_columns(names))


def length_columns(names: Collection[str]) -> tuple[str, str] | None:
    return next((pair for pair in LENGTH_COLUMNS.items() if pair[0] in names and pair[1] in names), None)


def as_fields(value: dict[str, object]) -> Fields:
    return {column_name(key): item for key, item in value.items()}


def no_prompt_column(found: list[str], column: str | None) -> str:
    """The message for a row or a header that lacks the prompt."""
    shown = ", ".join(repr(name[:40]) for name in found[:30]) or "none"
    missing = f"There is no column {column!r}" if column else f"There is no prompt column ({', '.join(PROMPT_COLUMNS)})"
    return f"{missing}. Columns found: {shown}. Pick one with --column NAME."
