"""Reads and writes YAML settings files, and finds the line to which an error in a setting belongs."""

import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from outrider.platform.core.errors import InputError
from outrider.platform.core.files import refuse_newer_version
from outrider.platform.settings.schema import is_whole_number, quote_value, unquoted

MAX_YAML_BYTES = 1 << 20
MAX_YAML_DEPTH = 64
_INT, _FLOAT = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"
_DECIMAL, _EXPONENT = re.compile(r"^[-+]?[0-9]+$"), re.compile(r"^[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$")
_CODE_FENCE = re.compile(r"(\s*)```\w*[ \t]*(\r?\n(?:.*\n)?)```\s*", re.DOTALL)
_QUOTED_OR_SPACES = re.compile(
    r"""(?P<quoted>'[^'\n]*'|"(?:[^"\\\n]|\\.)*+"?)"""
    r"|(?<=:)[ \t\xa0]+|(?<![^\n,[{-])[ \xa0]+"  # after a colon, other punctuation or the start of a line
    r"|(?<![ \xa0])[ \xa0]++(?=[#\r\n]|\Z)"  # before a comment or the end of a line
)


def _without_paste_artifacts(text: str) -> str:
    """Undoes what copying from a page adds: ``` lines around the text, and no-break spaces between its values."""
    text = text.removeprefix("\ufeff")
    if fenced := _CODE_FENCE.fullmatch(text):
        text = fenced[1] + fenced[2]
    return _QUOTED_OR_SPACES.sub(lambda found: found["quoted"] or " " * len(found[0]), text)


class _LimitError(yaml.MarkedYAMLError):
    """The text is valid YAML, but it is larger or deeper than any settings are."""


class _Loader(yaml.SafeLoader):
    """A YAML loader that refuses repeated keys, of which PyYAML keeps the last, and aliases that expand too far."""

    def __init__(self, text: str | bytes) -> None:
        super().__init__(text)  # which decodes all of the text into `buffer`, and ends that with a NUL
        self.buffer = _without_paste_artifacts(self.buffer.removesuffix("\0")) + "\0"
        self._extents: dict[yaml.Node, tuple[int, int]] = {}  # each node's size and depth, with its aliases expanded

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        assert node
        if not is_alias:
            self._extents[node] = self._extent(node)
        elif node not in self._extents:
            raise _LimitError(problem="an alias stands inside the value that it names", problem_mark=mark)
        return node

    def _extent(self, node: yaml.Node) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return 1 + len(node.value), 0
        children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        sizes, depths = zip((1, 0), *(self._extents[child] for child in children), strict=True)
        if (size := sum(sizes)) > 2 * MAX_YAML_BYTES:
            problem = f"its aliases expand to over {2 * MAX_YAML_BYTES >> 20} MB"
            raise _LimitError(problem=problem, problem_mark=node.start_mark)
        if (depth := 1 + max(depths)) > MAX_YAML_DEPTH:
            raise _LimitError(problem=f"values are nested over {MAX_YAML_DEPTH} deep", problem_mark=node.start_mark)
        return size, depth

    def construct_number(self, node: yaml.ScalarNode) -> int | float | str:
        """Reads a number as YAML 1.2 does: 010 is ten, not eight, and 1:30 is text, not ninety."""
        text = self.construct_scalar(node)
        if ":" in text:
            return text
        if node.tag == _FLOAT:
            return self.construct_yaml_float(node)
        return int(text) if _DECIMAL.match(text) else self.construct_yaml_int(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """A YAML dumper that quotes the strings that `_Loader` would read as numbers, such as the commit 1234e56."""


for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver(_FLOAT, _EXPONENT, list("-+0123456789"))
    _kind.add_implicit_resolver(_INT, _DECIMAL, list("-+0123456789"))
_Loader.add_constructor(_INT, _Loader.construct_number)
_Loader.add_constructor(_FLOAT, _Loader.construct_number)


def dump_yaml(values: Any) -> str:
    """Text that `parse_yaml` reads back as these values."""
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False)


def parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fault = ":" if isinstance(error, _LimitError) else " is not valid YAML:"
        raise InputError(f"{source}{line}{fault} {error.problem}.{_likely_cause(error)}") from None
    except yaml.YAMLError:
        raise InputError(f"{source} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except (RecursionError, ValueError, LookupError, TypeError, AttributeError) as error:  # a value unfit for its tag
        raise InputError(f"{source} is not valid YAML: {error}.") from None


def _likely_cause(error: yaml.MarkedYAMLError) -> str:
    """A sentence to append, since PyYAML's message does not say what is wrong with a tab."""
    return " YAML allows no tabs in indentation. Use spaces." if "'\\t'" in str(error.problem) else ""


def read_settings(path: Path, version: int) -> dict[str, Any]:
    """The mapping in a YAML file, whose format may be at most `version`. A file that names none is version 1."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_YAML_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_YAML_BYTES:
        raise InputError(f"{path} is over {MAX_YAML_BYTES >> 20} MB, too large for a file of settings.")
    values = parse_yaml(data, str(path))
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold settings as `key: value` lines.")
    found = unquoted(values.pop("version", 1), int)
    if not is_whole_number(found) or found < 1:
        raise InputError(f"{path}: version must be a whole number such as {version}, not {quote_value(found)}.")
    refuse_newer_version(path, int(found), version)
    return values


@contextmanager
def naming_error_line(path: Path, overridden: bool = False) -> Iterator[None]:
    """Wraps the checking of a file's settings, so that an InputError names the file and the line of its key.

    `overridden` means that flags changed some settings. An error that matches no line then says so.
    """
    try:
        yield
    except InputError as error:
        line = _line_of(error, path)
        where = f", line {line}" if line else ", as overridden" if overridden else ""
        raise InputError(f"{path}{where}: {error}") from None


class _Setting(NamedTuple):
    """One setting in a YAML file: the path of keys that leads to it, its value and its line."""

    keys: tuple[object, ...]
    value: object  # `...` if it is not a scalar
    line: int

    def fits(self, error: InputError) -> bool:
        """Whether the error is about this setting.

        The error's key path may skip levels. Its value tells apart settings of the same name, and a value in the file
        from one that a flag gave.
        """
        outer = iter(self.keys[:-1])
        if self.keys[-1] != error.key[-1] or not all(key in outer for key in error.key[:-1]):
            return False
        value = ... if isinstance(error.value, dict | list) else error.value
        return error.value is ... or value == self.value or repr(value) == repr(self.value)  # repr matches NaN


def _line_of(error: InputError, path: Path) -> int | None:
    if not error.key or not path.is_file():  # a pipe cannot be read twice
        return None
    try:
        return next((setting.line for setting in _settings(path.read_bytes()) if setting.fits(error)), None)
    except (OSError, yaml.YAMLError):  # the file has changed since it was read
        return None


def _settings(text: bytes) -> Iterator[_Setting]:
    """Every setting, outermost first. Then each scalar value again as a key, since an error's key may be a value."""
    loader = _Loader(text)
    root = loader.get_single_node()
    queue: deque[tuple[tuple[object, ...], yaml.Node | None]] = deque([((), root)])
    seen, names = {root}, []
    while queue:
        keys, parent = queue.popleft()
        for key, start, node in _children(loader, parent):
            value = loader.construct_object(node) if isinstance(node, yaml.ScalarNode) else ...
            yield _Setting((*keys, key), value, start.start_mark.line + 1)
            names.append(_Setting((*keys, key, value), value, node.start_mark.line + 1))
            if node not in seen:  # an alias's value is listed where it is defined
                seen.add(node)
                queue.append(((*keys, key), node))
    yield from names


def _children(loader: _Loader, node: yaml.Node | None) -> list[tuple[object, yaml.Node, yaml.Node]]:
    """Each child's key or index, the node at which it starts, and its value."""
    if isinstance(node, yaml.MappingNode):
        loader.flatten_mapping(node)
        return [(loader.construct_object(key), key, value) for key, value in node.value]
    return [(i, item, item) for i, item in enumerate(node.value)] if isinstance(node, yaml.SequenceNode) else []
