"""Rewrites the parts of a JSON schema that llguidance refuses, and that pydantic, zod and OpenAPI tools write."""

import json
import re
from functools import lru_cache
from typing import Any

from outrider.platform.core.cancellation import raise_if_cancelled
from outrider.platform.core.errors import InputError
from outrider.platform.requests.schemas import Schema
from outrider.platform.sampling.grammar import grammar_error

_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_DATA = ("const", "enum", "default", "examples")
_FORMATS_OF_ANY_TEXT = ("binary", "password", "path", "file-path", "directory-path")
_FORMATS_WITH_PATTERNS = ("cuid", "cuid2", "ulid", "nanoid", "emoji", "base64", "e164", "starts_with", "ends_with")
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-VERSION[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_LARGEST_BOUND = 2**53  # llguidance holds a bound as a float, and fails on those of int64


def rewrite_for_llguidance(schema: Schema, strict: bool) -> Schema:
    """The schema in terms that llguidance takes. Unless it is `strict`, a pattern with look-ahead or \\b is dropped.

    A strict schema must still hold. A branch of `anyOf` with such a pattern is dropped if another branch is left,
    as with pydantic's Decimal, which is a number or a string. Any other such pattern is refused.
    """
    return _rewrite(schema, strict)


def _rewrite(node: Any, strict: bool) -> Any:
    if isinstance(node, list):
        return [_rewrite(item, strict) for item in node]
    if not isinstance(node, dict):
        return node
    node = _in_supported_keywords(node)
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


def _in_supported_keywords(schema: Schema) -> Schema:
    """A copy, which accepts no value that the schema does not."""
    schema, format = dict(schema), str(schema.get("format"))
    if format in _FORMATS_OF_ANY_TEXT or (format in _FORMATS_WITH_PATTERNS and "pattern" in schema):
        del schema["format"]
    elif re.fullmatch("uuid[1-8]", format) and "pattern" not in schema:
        schema["pattern"] = _UUID.replace("VERSION", schema.pop("format")[-1])
    if schema.get("propertyNames") == {"type": "string"}:  # as every key is
        del schema["propertyNames"]
    if isinstance(branches := schema.get("anyOf"), list):  # zod's `undefined` matches nothing
        schema["anyOf"] = [branch for branch in branches if branch != {"not": {}}] or branches
    for keyword, sign in (("minimum", -1), ("maximum", 1)):
        if isinstance(bound := schema.get(keyword), int | float) and bound * sign > _LARGEST_BOUND:
            schema[keyword] = sign * _LARGEST_BOUND
    return schema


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
