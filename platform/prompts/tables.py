"""Rows from tables: delimited text and Parquet."""

import csv
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from outrider.platform.core.errors import InputError
from outrider.platform.prompts import limits, rows
from outrider.platform.prompts.rows import ID_COLUMNS, PROMPT_COLUMNS, FileRow, column_name, holds_prompts
from outrider.platform.prompts.source import lines, too_large

log = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_HEADER_LINES = 50  # how far down a header may be, under titles and empty rows
_HEADER_LENGTH = 100_000
_EXCEL_HINT = re.compile(r'"?sep=(.)', re.IGNORECASE)
_NAME = re.compile(r"([\w.-]{1,40}( [\w.-]{1,40}){0,2})?")
_SENTENCE = re.compile(r"\w \w.*[.?!]\s*$")
_INTEGER = re.compile(r"(0|[1-9][0-9]{0,17})([.,]0)?")


class _Header(NamedTuple):
    """A line that may be the table's header, split by one delimiter."""

    line: int
    delimiter: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [column_name(cell.strip().strip('"')) for cell in self.cells]

    @property
    def only_names(self) -> bool:
        """Whether every cell looks like a column name. Prose has punctuation, long phrases or spaces after commas."""
        return all(_NAME.fullmatch(cell) for cell in self.cells)

    @property
    def is_certain(self) -> bool:
        """Whether the line has names that no row of data would have: a known second column, or a trace's columns."""
        return bool(rows.length_columns(self.names) or {*ID_COLUMNS, "category", "max_tokens"}.intersection(self.names))


def looks_like_table(text: str, name: str) -> bool:
    """Whether text that has no telling file name starts with a header, and is not just a prompt to a line."""
    header = _find_header(text, None)
    if header is None or not (header.only_names or header.is_certain):
        return False
    above = _lines_above(text, header)
    is_padded = len(header.cells) > 1 and all(len(cells) == len(header.cells) for _, cells in above)
    if _EXCEL_HINT.match(text) or header.is_certain or is_padded or not above:
        if len(header.cells) == 1 or not header.is_certain:
            log.info("%s is read as a table, with line %d as its header.", name, header.line)
        return True
    log.warning(
        "%s is read as one prompt to a line. If line %d is the header of a table, give --column.", name, header.line
    )
    return False


def table_rows(text: str, name: str, column: str | None) -> Iterator[FileRow]:
    header = _find_header(text, column)
    if header is None:
        candidates = _possible_headers(text)
        likeliest = max(candidates, key=lambda row: (row.only_names, sum(map(bool, row.cells))), default=None)
        if likeliest is None:
            return
        problem = rows.no_prompt_column([cell for cell in likeliest.cells if cell], column)
        raise InputError(f"{name}, line {likeliest.line}: {problem} If there is no header, add one.")
    _check_lines_above(text, name, header)
    if not column:
        _check_is_not_title(text, name, header)
        _check_is_not_data(text, name, header)
    names, repeats = header.names, []
    if repeated := [key for key, count in Counter(names).items() if key and count > 1]:
        raise InputError(f"{name}, line {header.line}: two columns are named {repeated[0]!r}. Rename one.")
    for line, cells in _records(text, name, header):
        where = f"{name}, line {line}"
        if isinstance(cells, str):
            yield FileRow(where, None, cells)
        elif cells == header.cells:  # joined files repeat the header
            repeats.append(line)
        elif _filled(cells[len(names) :]):
            fix = f"Put double quotes around text that contains {header.delimiter!r}."
            yield FileRow(where, None, f"{len(cells)} cells under a header of {len(names)}. {fix}")
        elif _filled(cells):
            yield FileRow(where, {key: _cell(key, cell) for key, cell in itertools.zip_longest(names, cells) if key})
    if repeats:
        log.warning("%s: left out %d repeat(s) of the header, from line %d on.", name, len(repeats), repeats[0])


def _check_lines_above(text: str, name: str, header: _Header) -> None:
    """Warns of titles above the header, and refuses lines there that may be rows or the real header."""
    above = _lines_above(text, header)
    if not above:
        return
    width = _filled(header.cells)
    if width > 1:
        least = width if header.is_certain else 2
        unclear = [line for line, cells in above if _filled(cells) >= least]
    else:  # a title looks like a row, unless a blank line sets it apart or it is one phrase over the header
        last_line, last_cells = above[-1]
        is_title = last_line < header.line - 1 or (len(above) == 1 and " " in last_cells[0].strip())
        unclear = [] if is_title and _filled(last_cells) == 1 else [above[0][0]]
    if unclear:
        raise InputError(
            f"{name}: it is unclear whether line {unclear[0]} or line {header.line} is the header. If it is line "
            f"{unclear[0]}, name its prompt column with --column NAME. If it is line {header.line}, delete the lines "
            "above it. If there is no header, add one."
        )
    log.warning("%s: the header is line %d. Left out %d line(s) of titles above it.", name, header.line, len(above))


def _check_is_not_title(text: str, name: str, header: _Header) -> None:
    """Refuses a title such as `Question` over a header such as `id,prompt`."""
    if _filled(header.cells) > 1:
        return
    for other in _possible_headers(text):
        if other.line > header.line and other.is_certain and holds_prompts(other.names, None):
            raise InputError(
                f"{name}: it is unclear whether line {header.line} or line {other.line} is the header. If it is line "
                f"{header.line}, give --column {header.names[0]}. If it is line {other.line}, delete the lines "
                "above it."
            )


def _check_is_not_data(text: str, name: str, header: _Header) -> None:
    """Refuses a first row such as `Why is the sky blue?,question`, which names a prompt column by accident."""
    if header.is_certain or _filled(header.cells) == 1:
        return
    places = [place for place, key in enumerate(header.names) if key in PROMPT_COLUMNS]
    below = (cells for _, cells in itertools.islice(_records(text, name, header), _HEADER_LINES))
    labels = (
        column_name(cells[place])
        for cells in below
        if isinstance(cells, list) and cells != header.cells
        for place in places
        if place < len(cells)
    )
    if places and (any(map(_SENTENCE.search, header.cells)) or any(label in PROMPT_COLUMNS for label in labels)):
        raise InputError(
            f"{name}: it is unclear whether line {header.line} is the header or a row. If it is the header, give "
            f"--column {header.names[places[0]]}. If there is no header, add one."
        )


def _lines_above(text: str, header: _Header) -> list[tuple[int, list[str]]]:
    """The number and cells of each line over the header, but for empty ones and Excel's `sep=`."""
    numbered = enumerate(itertools.islice(lines(text), header.line - 1), 1)
    above = (
        (number, next(csv.reader([line[:_HEADER_LENGTH]], delimiter=header.delimiter), []))
        for number, line in numbered
        if not (number == 1 and _EXCEL_HINT.match(line))
    )
    return [(number, cells) for number, cells in above if _filled(cells)]


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _cell(key: str, cell: str | None) -> str | int | None:
    # A numeric id is the number that it would be in JSON or Parquet; "007" stays text.
    number = _INTEGER.fullmatch(cell.strip()) if cell and key in ID_COLUMNS else None
    return int(number[1]) if number else cell


def _possible_headers(text: str) -> Iterator[_Header]:
    hint = _EXCEL_HINT.match(text)
    for number, line in enumerate(itertools.islice(lines(text), _HEADER_LINES), 1):
        if line.strip() and len(line) <= _HEADER_LENGTH and not (hint and number == 1):
            for delimiter in hint[1] if hint else _DELIMITERS:
                yield _Header(number, delimiter, next(csv.reader([line], delimiter=delimiter)))


def _find_header(text: str, column: str | None) -> _Header | None:
    """The first line that names a prompt column, split by the delimiter that finds the most cells in it."""
    headers = (row for row in _possible_headers(text) if holds_prompts(row.names, column))
    return min(headers, key=lambda row: (row.line, -len(row.cells)), default=None)


def _records(text: str, name: str, header: _Header) -> Iterator[tuple[int, list[str] | str]]:
    """The records under the header, each as the line on which it starts and its cells, or else its fault."""
    reader = csv.reader(
        itertools.islice(lines(text), header.line, None),
        # With one column nothing separates cells, and spreadsheets leave other locales' delimiters unquoted.
        delimiter=header.delimiter if len(header.cells) > 1 else "\x1f",
        # Leading spaces are a prompt's indentation, unless the header shows them to be padding.
        skipinitialspace=len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:]),
        strict=True,
    )
    while True:
        line = header.line + reader.line_num + 1
        previous_limit = csv.field_size_limit(limits.MAX_FILE_BYTES)
        try:
            record: list[str] | str = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            record = (
                f"the quotes do not pair up ({error}). "
                'Put the whole cell in double quotes, and write each quote inside it as "".'
            )
            if header.line + reader.line_num > line:  # it took in later lines, which may be rows of their own
                raise InputError(f"{name}, line {line}: {record}") from None
        finally:
            csv.field_size_limit(previous_limit)
        yield line, record


def parquet_rows(data: bytes, name: str) -> Iterator[FileRow]:
    import pyarrow
    import pyarrow.parquet

    number = size = 0
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        if sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups)) > limits.MAX_FILE_BYTES:
            raise too_large(name)
        # That total counts a repeated value once, so the batches are small and are measured too.
        for batch in file.iter_batches(batch_size=64, use_threads=False):
            size += batch.nbytes
            if size > limits.MAX_FILE_BYTES:
                raise too_large(name)
            for value in _in_microseconds(batch).to_pylist():
                number += 1
                yield FileRow(f"{name}, row {number}", {key: _without_nulls(item) for key, item in value.items()})
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{name}: not a readable Parquet file ({error}). Copy or export it again.") from None


def _without_nulls(value: object) -> object:
    """A Parquet struct has a null for each key that only another row has, which would change a tool or a schema."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _in_microseconds(batch: Any) -> Any:
    """Casts a batch's timestamps to microseconds in UTC, since Python's datetime holds no nanoseconds."""
    import pyarrow

    for index, field in enumerate(batch.schema):
        if pyarrow.types.is_timestamp(field.type):
            batch = batch.set_column(index, field.name, batch[index].cast(pyarrow.timestamp("us"), safe=False))
    return batch
