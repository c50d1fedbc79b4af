"""Reads a request's `tools` and `tool_choice`."""

import re
import reprlib
from dataclasses import dataclass, field
from typing import Any, Literal

from outrider.platform.core.errors import InputError, under_setting
from outrider.platform.requests.fields import read_fields
from outrider.platform.requests.limits import RequestLimits
from outrider.platform.requests.schemas import check_schemas
from outrider.platform.settings.schema import Checked


@dataclass(frozen=True)
class FunctionDefinition(Checked):
    """The `function` of a tool."""

    name: str
    parameters: dict[str, Any] = field(default_factory=dict)
    strict: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"[\w.:/-]{1,128}", self.name):
            raise InputError(f"A function's name is 1 to 128 letters, digits and _-.:/, not {reprlib.repr(self.name)}.")
        if self.parameters.get("type", "object") != "object":
            raise InputError(f"The parameters of {self.name} must be a schema of type 'object'.")

    @property
    def schema(self) -> dict[str, Any]:
        """The schema of the arguments, which allows no unlisted argument unless `parameters` says so."""
        is_plain = not self.parameters.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
        return {"type": "object"} | ({"additionalProperties": False} if is_plain else {}) | self.parameters


@dataclass(frozen=True)
class _Tool(Checked):
    """An item of `tools`, or a `tool_choice` that names a function."""

    function: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class _AllowedTools(Checked):
    mode: Literal["auto", "required"]
    tools: list[Any]


@dataclass(frozen=True)
class ToolConfig:
    """The tool calls that a reply may or must make."""

    functions: list[FunctionDefinition]
    required: bool
    parallel: bool


def read_tool_config(
    tools: list[Any], choice: str | dict[str, Any], parallel: bool, limits: RequestLimits
) -> ToolConfig | None:
    """The tool calls that the reply may make, or None if it may make none."""
    with under_setting("tools"):
        functions = {function.name: function for function in map(_function, tools)}
        if len(functions) < len(tools):
            raise InputError("Two of the tools have the same name. Rename one.")
    check_schemas([function.parameters for function in functions.values()], limits, "tools")
    with under_setting("tool_choice"):
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            allowed = read_fields(_AllowedTools, choice.get("allowed_tools"), "tool_choice.allowed_tools")
            functions, choice = _chosen(allowed.tools, functions), allowed.mode
        if isinstance(choice, dict):
            return ToolConfig(list(_chosen([choice], functions).values()), required=True, parallel=False)
        if choice == "required" and not functions:
            raise InputError("tool_choice requires a call, and there are no tools. Add one.")
    if not functions or choice == "none":
        return None
    return ToolConfig(list(functions.values()), choice == "required", parallel)


def _chosen(choices: list[Any], functions: dict[str, FunctionDefinition]) -> dict[str, FunctionDefinition]:
    """The functions that `tool_choice` names."""
    names = [_function(choice).name for choice in choices]
    if unknown := [name for name in names if name not in functions]:
        raise InputError(f"tool_choice names {unknown[0]}, which is not among the tools.")
    return {name: functions[name] for name in names}


def _function(tool: object) -> FunctionDefinition:
    if isinstance(tool, dict) and (kind := tool.get("type")) not in (None, "function"):
        raise InputError(f"A tool, or a choice of one, must have the type 'function', not {reprlib.repr(kind)}.")
    return read_fields(FunctionDefinition, read_fields(_Tool, tool, "A tool").function, "A tool's function")
