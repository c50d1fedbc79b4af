"""Rows from JSON: one value a line, pretty-printed values, a list, or an object around one list."""

import ast
import json
import logging
import re
from collections.abc import Generator, Iterator

from outrider.platform.core.errors import InputError
from outrider.platform.prompts import limits
from outrider.platform.prompts.rows import FileRow, column_name, holds_prompts, is_message

log = logging.getLogger(__name__)

_START = re.compile(r'\s*(\{\s*["}]|\[\s*[\[\]{"])')
_GAP = re.compile(r"[\s,]*")
_AFTER_ROW = re.compile(r'[ \t,]*(\n|[\[\]{"]|\Z)')
_LOG_PREFIX = re.compile(r"\[(?![\s\[\]{\"])")  # such as "[INFO]", or token ids
_INDENT = re.compile(r"[ \t]*")
_PYTHON_START = re.compile(r"\[?\{'|\['")
_PYTHON_LENGTH = 1_000_000  # Python's parser takes far more memory than its text
_MAY_HAVE_EXTRAS = re.compile(r",\s*[]}]|(?<!\S)//")
_STRING_OR_EXTRA = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?|(?P<extra>(?<!\S)//.*|,(?=(?:\s|(?<!\S)//.*)*+[]}]))')
_DECODER = json.JSONDecoder()
# Strings under any other name, beside other fields, are more likely one row's tags or choices than prompts.
_LIST_NAMES = ("prompts", "questions", "instructions", "texts", "inputs", "data", "items", "rows")


def looks_like_json(text: str) -> bool:
    return _START.match(text) is not None


def json_rows(text: str, name: str, column: str | None) -> Iterator[FileRow]:
    text = _without_extras(text, name)
    scanner, end = _Scanner(text, name), 0
    while True:  # to the first value, past bad rows such as a comment
        if (start := _skip(text, end)) == len(text):
            return
        if scanner.opens_list_of_rows(start):
            yield from scanner.lists(start)
            return
        first, end = scanner.row(start)
        if not first.error:
            break
        yield first
    if _skip(text, end) == len(text) and (wrapped := _wrapped_list(first.value, column)):
        key, items = wrapped
        yield from (FileRow(f"{name}, item {number} of {key!r}", item) for number, item in enumerate(items, 1))
        return
    yield first
    while (start := _skip(text, end)) < len(text):
        row, end = scanner.row(start)
        yield row


def _without_extras(text: str, name: str) -> str:
    """Blanks the trailing commas and // comments of hand-written JSON. Every line and column stays where it is."""
    if not _MAY_HAVE_EXTRAS.search(text):
        return text
    parts, end, comments = [], 0, 0
    for found in _STRING_OR_EXTRA.finditer(text):
        if extra := found["extra"]:
            parts += [text[end : found.start()], " " * len(extra)]
            end, comments = found.end(), comments + (extra != ",")
    if comments:
        log.warning("%s: left out %d comment(s).", name, comments)
    return "".join([*parts, text[end:]])


class _Scanner:
    """Decodes one value at a time, front to back, so that each knows its line."""

    def __init__(self, text: str, name: str) -> None:
        self._text = text
        self._name = name
        self._line = 1
        self._counted = 0
        self._met_bad_row = False

    def opens_list_of_rows(self, start: int) -> bool:
        """Whether a list starts here that is not itself one prompt, made of messages or token ids."""
        if self._text[start] != "[" or _LOG_PREFIX.match(self._text, start):
            return False
        try:
            item, _ = _DECODER.raw_decode(self._text, _skip(self._text, start + 1))
        except (ValueError, RecursionError):
            return True  # the list is empty, or `_value` will report the fault with its line
        return not (is_message(item) or isinstance(item, int))

    def lists(self, start: int) -> Iterator[FileRow]:
        """The items of every list from `start` on: joining two files leaves two lists."""
        while start < len(self._text):
            if self._text[start] != "[":
                raise InputError(f"{self._where(start)}: text after the end of the JSON list. Move it inside the list.")
            end = yield from self._items(start)
            start = _skip(self._text, end)

    def _items(self, start: int) -> Generator[FileRow, None, int]:
        end = start + 1
        while (start := _skip(self._text, end)) < len(self._text):
            if self._text[start] == "]":
                return start + 1
            row, end = self._value(start, len(self._text))
            if row.error:  # in a list, nothing shows where the next row starts
                raise InputError(f"{row.where}: {row.error}")
            yield row
        raise InputError(f"{self._where(end)}: the JSON list has no closing ']'. Check that the file is complete.")

    def row(self, start: int) -> tuple[FileRow, int]:
        """The row at `start`, outside any list, and where it ends. A bad row ends where a line starts another."""
        # The decoder counts lines from the top for each error, so after the first it is given only the row's own text.
        stop = self._next_row(start) if self._met_bad_row else len(self._text)
        row, end = self._value(start, stop)
        if not row.error and not _AFTER_ROW.match(self._text, end):
            row = FileRow(row.where, None, "not valid JSON (other text follows the value). Correct or remove the row.")
        if not row.error:
            return row, end
        self._met_bad_row = True
        return row, self._next_row(start)

    def _next_row(self, start: int) -> int:
        """The start of the next line that is not indented further, and has no key or closing bracket at its start."""
        line_start = self._text.rfind("\n", 0, start) + 1
        indent = _INDENT.match(self._text, line_start, start)
        depth = len(indent[0]) if indent else 0
        found = re.compile(rf'\n[ \t]{{0,{depth}}}(?![\s\]}}]|"[^"\n]*"\s*:)').search(self._text, start)
        return found.start() if found else len(self._text)

    def _value(self, start: int, stop: int) -> tuple[FileRow, int]:
        """The value at `start`, which ends by `stop`, and where it ends."""
        where = self._where(start)
        text, offset = (self._text, 0) if stop == len(self._text) else (self._text[start:stop], start)
        try:
            value, end = _DECODER.raw_decode(text, start - offset)
        except json.JSONDecodeError as error:
            line = self._line + text.count("\n", start - offset, error.pos)
            cause = f"{error.msg.removesuffix(' at')} at line {line}, column {error.colno}"
            return FileRow(where, None, f"not valid JSON ({cause}). Correct or remove the row."), start
        except ValueError:
            return FileRow(where, None, "a number has too many digits. Put it in quotes."), start
        except RecursionError:
            return _too_deep(where), start
        return _too_deep(where) if nesting(value) > limits.MAX_NESTING else FileRow(where, value), offset + end

    def _where(self, position: int) -> str:
        self._line += self._text.count("\n", self._counted, position)
        self._counted = position
        return f"{self._name}, line {self._line}"


def _skip(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


def nesting(value: object) -> int:
    depth = 0
    level = [value]
    while containers := [item for item in level if isinstance(item, (dict, list))]:
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
        depth += 1
    return depth


def _too_deep(where: str) -> FileRow:
    return FileRow(where, None, f"JSON nested more than {limits.MAX_NESTING} levels deep. Flatten or remove the row.")


def _wrapped_list(value: object, column: str | None) -> tuple[str, list[object]] | None:
    """The one list of rows in an object such as {"version": 1, "data": [...]}, with its name."""
    if not isinstance(value, dict) or holds_prompts(set(map(column_name, value)), column) or "input" in value:
        return None
    found = [
        (key, items)
        for key, items in value.items()
        if isinstance(items, list) and items and not is_message(items[0])
        if isinstance(items[0], dict) or len(value) == 1 or column_name(key) in _LIST_NAMES
    ]
    return found[0] if len(found) == 1 else None


def embedded_json(value: object) -> object:
    """The list or object that a string spells, as in a CSV cell or a logged body; anything else unchanged."""
    if not isinstance(value, str):
        return value
    if _PYTHON_START.match(value):
        return _python_literal(value)
    try:
        return json.loads(value) if looks_like_json(value) else value
    except (ValueError, RecursionError):
        return value


def _python_literal(text: str) -> object:
    """The list or dict whose `repr` is exactly `text`, as pandas writes a cell, or else `text`."""
    if len(text) > _PYTHON_LENGTH:
        return text
    try:
        value = ast.literal_eval(text)
        return json.loads(json.dumps(value)) if repr(value) == text else text
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return text
