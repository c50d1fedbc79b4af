"""Length traces, which record each request's token counts and time but no text, and the text that fills them."""

import json
import logging
import math
import reprlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from outrider.platform.core.errors import InputError
from outrider.platform.prompts import limits, log_fields
from outrider.platform.prompts.prompt import Prompt, TraceLengths
from outrider.platform.prompts.rows import Fields

log = logging.getLogger(__name__)

_BLOCK_SIZES = (512, 16, 32, 64, 128, 256, 1024)  # Mooncake's first, and then that of Alibaba's Qwen traces
_UNIX_TIME = 1e9  # an offset is less than this


def trace_prompt(base: Prompt, fields: Fields, columns: tuple[str, str]) -> Prompt | None:
    """`base` with a trace row's lengths. None for a length of 0, which is how traces record a failed request."""
    input_length, output_length = (_length(fields[name], name) for name in columns)
    if not input_length or not output_length:
        return None
    lengths = TraceLengths(input_length, _hash_ids(fields.get("hash_ids")))
    return replace(base, lengths=lengths, max_tokens=output_length, sampling={"ignore_eos": True})


def with_time_unit(fields: Fields, columns: tuple[str, str]) -> Fields:
    """Marks Mooncake's `timestamp` as milliseconds. The Qwen traces, which have a `chat_id`, use seconds."""
    offset = log_fields.as_number(fields.get("timestamp"))
    if columns[0] != "input_length" or "chat_id" in fields or not isinstance(offset, int | float):
        return fields
    return fields if offset >= _UNIX_TIME else fields | {"timestamp": None, "timestamp_ms": offset}


def _length(value: object, name: str) -> int:
    is_grouped = isinstance(value, str) and value.strip()[-4:-3] == "."  # 1.000 may be a thousand
    number = log_fields.as_number(value)
    if is_grouped or type(number) is not int or not 0 <= number <= limits.MAX_PROMPT_LENGTH:
        raise InputError(
            f"{name} is {reprlib.repr(value)}. Give a number of tokens up to {limits.MAX_PROMPT_LENGTH:,}, "
            "in plain digits."
        )
    return number


def _hash_ids(value: object) -> tuple[int, ...]:
    if log_fields.is_blank(value, "hash_ids"):
        return ()
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    ids = tuple(map(log_fields.as_number, value)) if isinstance(value, list) else (None,)
    if not all(type(id) is int for id in ids):
        raise InputError(f"hash_ids is {reprlib.repr(value)}. Give a list of whole numbers.")
    return ids


def default_text() -> str:
    """Python's language reference, which comes with Python: English prose and code, longer than most prompts."""
    from pydoc_data.topics import topics

    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))  # several topics repeat a section


def fill_traces(prompts: Sequence[Prompt], encode: Callable[[str], list[int]], text: str | None = None) -> list[Prompt]:
    """The prompts, with each trace row given as many token ids of `text` as its length says.

    Rows share a prefix for as many blocks as their `hash_ids` agree, and go on from different places in the text.
    """
    lengths = [prompt.lengths for prompt in prompts if prompt.lengths]
    if not lengths:
        return list(prompts)
    passages = _Passages(encode(default_text() if text is None else text), _block_size(lengths))
    if (longest := max(own.input_length for own in lengths)) > len(passages.tokens):
        log.warning(
            "The text that fills the trace has %d tokens, and a prompt has %d, so it repeats within a prompt. "
            "That flatters methods that copy from the prompt. Give a longer --trace-text.",
            *(len(passages.tokens), longest),
        )
    return [replace(own, token_ids=passages.prompt(own.lengths)) if own.lengths else own for own in prompts]


def _block_size(lengths: Sequence[TraceLengths]) -> int:
    """The tokens that a hash id stands for, which a trace does not state: the size that fits the most rows."""

    def fitting(size: int) -> int:
        return sum(abs(len(own.hash_ids) - own.input_length / size) < 1 for own in lengths if own.hash_ids)

    return max(_BLOCK_SIZES, key=fitting)


class _Passages:
    """Cuts prompts from one text. A block's first child continues its text, and other children start elsewhere."""

    def __init__(self, tokens: list[int], block_size: int) -> None:
        if not tokens:
            raise InputError("The text that fills the trace is empty. Give another --trace-text.")
        self.tokens, self._block_size = tokens, block_size
        self._blocks: dict[tuple[int, object], tuple[int, int]] = {}  # by parent and hash id: its number and start
        self._continued = {-1}  # the blocks that have a child. -1 stands for the start of a prompt
        # Steps of the golden ratio spread the starts evenly, and repeat none until every token has been a start.
        self._step = next(s for s in range(int(len(tokens) * 0.618), len(tokens) + 1) if math.gcd(s, len(tokens)) == 1)
        self._starts = 0

    def prompt(self, lengths: TraceLengths) -> list[int]:
        ids: list[int] = []
        parent, end = -1, 0
        for hash_id in (*lengths.hash_ids, None):  # what the ids do not cover is this row's alone
            if not (missing := lengths.input_length - len(ids)):
                break
            parent, start = self._block(parent, object() if hash_id is None else hash_id, end)
            end = start + (missing if hash_id is None else min(missing, self._block_size))
            ids += (self.tokens[place % len(self.tokens)] for place in range(start, end))
        return ids

    def _block(self, parent: int, hash_id: object, parent_end: int) -> tuple[int, int]:
        if (parent, hash_id) not in self._blocks:
            start = parent_end
            if parent in self._continued:
                start, self._starts = self._starts * self._step, self._starts + 1
            self._continued.add(parent)
            self._blocks[parent, hash_id] = len(self._blocks), start
        return self._blocks[parent, hash_id]
