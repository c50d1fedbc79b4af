"""The syntax of --methods: methods between commas, each with any options of its own, as in `a,b:k=1:j=2,b:k=3`."""

import re
from typing import Any, NamedTuple

from outrider.pipelines.method import Method, find_method
from outrider.platform.errors import InputError
from outrider.platform.files import parse_yaml


class Variant(NamedTuple):
    label: str  # the name of its row: the method's name, and then the options as they were typed
    method: Method
    options: dict[str, Any]


def split_methods(text: str) -> list[str]:
    return [item for item in _split(text, ",") if item]


def parse_variant(text: str) -> Variant:
    name, _, rest = text.partition(":")
    if "=" in name:
        raise InputError(f"--methods has {text!r} where a method should be. Write options as METHOD:KEY=1:OTHER=2.")
    method, settings = find_method(name.strip()), _split(rest, r":(?=\s*[\w-]+\s*=)") if rest else []
    options = {}
    for setting in settings:
        key, equals, value = map(str.strip, setting.partition("="))
        if not equals:
            raise InputError(f"--methods takes METHOD:KEY=VALUE, not {text!r}.")
        if key in options:
            raise InputError(f"--methods {text} sets {key} twice. To compare values, list the method once for each.")
        options[key] = parse_yaml(value, f"--methods {text}")
    return Variant(":".join([method.name, *settings]), method, options)


def _split(text: str, separator: str) -> list[str]:
    """A separator inside brackets or quotes is part of a value, as in `candidates=[2,1,1]`."""
    parts, start, depth = [], 0, 0
    for found in re.finditer(rf"""(?<==)"[^"]*"|(?<==)'[^']*'|[][{{}}]|(?P<separator>{separator})""", text):
        depth += (found[0] in ("[", "{")) - (found[0] in ("]", "}"))
        if found["separator"] and not depth:
            parts.append(text[start : found.start()].strip())
            start = found.end()
    return [*parts, text[start:].strip()]
