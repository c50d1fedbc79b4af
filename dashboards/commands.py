"""The `outrider serve` command that runs a bench's or a sweep's recommended decoder."""

import json
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from outrider.platform.config import resolve_paths
from outrider.platform.data.uris import is_remote, join_address, redacted
from outrider.tuning.output.names import BEST
from outrider.tuning.results.schema import Results

# The keys of a decoder file that have a flag of the same name, and the mappings whose flag takes KEY=VALUE.
_VALUE_FLAGS = (
    *("model", "revision", "draft", "draft_revision", "draft_vocabulary", "reward", "method", "max_model_len"),
    *("placement", "devices", "tensor_parallel", "pipeline_parallel", "device", "backend", "dtype", "activations"),
    *("kv_cache_dtype", "threads"),
)
_PAIR_FLAGS = {"options": "--set", "quantization": "--quantization"}


class ServeCommand(NamedTuple):
    """A shell command, and any step that has to come before it."""

    line: str
    first_step: str | None = None


def serve_command(results: Results, address: str | None) -> ServeCommand | None:
    """`address` is where the results are saved, if that is known. Returns None if nothing is recommended."""
    if not results.best:
        return None

    def command(*flags: str) -> str:
        return shlex.join(["outrider", "serve", *flags, *_name_flags(results)])

    if results.kind == "sweep" and address and not is_remote(address):
        return ServeCommand(command("--config", str(Path(address).absolute() / BEST)))
    if all(_has_flag(key, value) for key, value in results.best.items()):
        return ServeCommand(command(*_flags(resolve_paths(results.best, Path()))))
    first_step = f"First save this decoder file as {BEST}."
    if results.kind == "sweep" and address:
        first_step = f"First download {redacted(join_address(address, BEST))}."
    return ServeCommand(command("--config", BEST), first_step)


def _name_flags(results: Results) -> list[str]:
    """If a quantised copy has won, it is served under the original's name, which the clients already send."""
    conditions = results.final.conditions
    is_copy = "model" in conditions.get("settings", {}).get(results.final.winner.method, {})
    return ["--name", conditions["models"]["target"]["name"]] if is_copy else []


def _has_flag(key: str, value: Any) -> bool:
    return key in _PAIR_FLAGS or (key in _VALUE_FLAGS and not isinstance(value, Mapping))


def _flags(values: Mapping[str, Any]) -> Iterator[str]:
    for key, value in values.items():
        if key in _PAIR_FLAGS:
            for name, item in value.items():
                yield from (_PAIR_FLAGS[key], f"{name}={_yaml_scalar(item)}")
        else:
            yield from (f"--{key.replace('_', '-')}", str(value))


def _yaml_scalar(value: Any) -> str:
    """The value on one line, as `--set` reads it. A string has quotes only where it would be read as something else."""
    from outrider.platform.settings.yaml_files import parse_yaml

    is_word = isinstance(value, str) and value.isidentifier() and parse_yaml(value, "a value") == value
    return value if is_word else json.dumps(value, separators=(", ", ": "))
