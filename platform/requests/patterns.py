"""The regular expressions of a JSON schema that llguidance cannot enforce, such as look-ahead and word boundaries."""

import json
from functools import lru_cache
from typing import Any

from outrider.platform.cancellation import raise_if_cancelled
from outrider.platform.errors import InputError
from outrider.platform.grammar import grammar_error
from outrider.platform.requests.schemas import Schema

_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_DATA = ("const", "enum", "default", "examples")


def without_unenforceable_patterns(schema: Schema, strict: bool) -> Schema:
    """Unless the schema is `strict`, such a pattern is dropped.

    A strict schema must still hold. A branch of `anyOf` with such a pattern is dropped if another branch is left,
    as with pydantic's Decimal, which is a number or a string. Any other such pattern is refused.
    """
    return _rewrite(schema, strict)


def _rewrite(node: Any, strict: bool) -> Any:
    if isinstance(node, list):
        return [_rewrite(item, strict) for item in node]
    if not isinstance(node, dict):
        return node
    node = dict(node)
    if isinstance(node.get("pattern"), str) and not _is_kept(node["pattern"], strict):
        del node["pattern"]
    by_pattern = node.get("patternProperties")
    if isinstance(by_pattern, dict) and not all(_is_kept(pattern, strict) for pattern in by_pattern):
        del node["patternProperties"]
        node.pop("additionalProperties", None)  # which would now apply to the keys that the patterns matched
    for key, value in node.items():
        if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            node[key] = {name: _rewrite(schema, strict) for name, schema in value.items()}
        elif key == "anyOf" and isinstance(value, list):
            node[key] = _enforceable_branches(value, strict)
        elif key not in _DATA:
            node[key] = _rewrite(value, strict)
    return node


def _enforceable_branches(branches: list[Any], strict: bool) -> list[Any]:
    kept, refusal = [], None
    for branch in branches:
        try:
            kept.append(_rewrite(branch, strict))
        except InputError as error:
            refusal = error
    if refusal and all(branch == {"type": "null"} for branch in kept):  # a value that can only be null is lost
        raise refusal
    return kept


def _is_kept(pattern: str, strict: bool) -> bool:
    raise_if_cancelled()
    if (error := _pattern_error(pattern)) and strict:
        raise InputError(
            f"The pattern {pattern[:200]!r} cannot be enforced. Patterns may have no look-ahead, look-behind, "
            f"back-reference or \\b, and this one fails with: {error.rpartition('error: ')[2]}"
        )
    return not error


@lru_cache(maxsize=1024)
def _pattern_error(pattern: str) -> str:
    return grammar_error(f"start: %json {json.dumps({'type': 'string', 'pattern': pattern})}")
