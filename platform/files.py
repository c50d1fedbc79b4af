"""Reading the YAML files that users write, and writing files that are never seen half-done."""

import re
import secrets
from pathlib import Path
from typing import Any

import yaml

from outrider.platform.errors import InputError

MAX_YAML_BYTES = 1 << 20


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys, where YAML would silently keep the last, and reads 1e-3 as a number."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")


def parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{source}{line} is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise InputError(f"{source} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except (RecursionError, ValueError, KeyError, TypeError, AttributeError) as error:  # a value unfit for its tag
        raise InputError(f"{source} is not valid YAML: {error}.") from None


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
    found = values.pop("version", 1)
    if type(found) is not int or found < 1:
        raise InputError(f"{path}: version must be a whole number such as {version}, not {found!r}.")
    if found > version:
        raise InputError(f"{path} has format version {found}, and this outrider reads up to {version}. Upgrade it.")
    return values


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
