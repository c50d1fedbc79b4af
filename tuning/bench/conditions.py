"""What is needed to repeat a measurement, or to tell that two cannot be compared."""

import platform
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from importlib import metadata
from typing import Any

from outrider.pipelines.workers.spec import ModelInfo
from outrider.platform.prompts import fingerprint, requests_fingerprint
from outrider.platform.prompts.loader import describe_unused_fields
from outrider.platform.sampling.params import SamplingParams
from outrider.tuning.bench.workload import Workload

_TEXT_SETTINGS = ("stop", "logit_bias", "grammar", "cache_salt")  # a row's own values are its user's, and not recorded
_MAX_LISTED_VALUES = 6


def describe_conditions(loaded: Mapping[str, ModelInfo], work: Workload) -> dict[str, Any]:
    sampling, requests_hash = summarize_sampling(work), requests_fingerprint(work.prompts)
    prompts = {"count": len(work), "hash": fingerprint(work.prompts), "skipped_rows": work.skipped_rows}
    return {
        "models": {role: asdict(model) for role, model in loaded.items()},
        "prompts": prompts | ({"requests_hash": requests_hash} if requests_hash else {}),
        "sampling": sampling,
        "workload_notes": _workload_notes(work, sampling),
        "concurrency": work.load.max_concurrency,
        "load": str(work.load),
        "open_load": work.load.is_open_loop,
        "versions": {"python": platform.python_version()}
        | {n: _version(n) for n in ("outrider", "torch", "transformers")},
    }


def summarize_sampling(work: Workload) -> dict[str, Any]:
    """Each sampling setting as the requests ran with it: the value that they all had, or else a summary.

    A summary is `{"prompts_by_value": {...}}`, `{"min": ..., "max": ...}` for many values, or `{"set_in_prompts": N}`.
    """
    used: dict[str, Any] = {}
    for name, default in vars(work.params).items():
        values = [getattr(params, name) for _, params in work.jobs]
        if all(value == default or not (value or default or name not in _TEXT_SETTINGS) for value in values):
            used[name] = default
        elif name in _TEXT_SETTINGS:
            used[name] = {"set_in_prompts": sum(map(bool, values))}
        elif len(counts := Counter(values)) == 1:
            used[name] = values[0]
        elif len(counts) <= _MAX_LISTED_VALUES or None in counts:
            in_order = sorted(counts, key=lambda value: (value is not None, value))
            used[name] = {"prompts_by_value": {_format_value(value): counts[value] for value in in_order}}
        else:
            used[name] = {"min": min(values), "max": max(values)}
    return used


def _workload_notes(work: Workload, sampling: dict[str, Any]) -> list[str]:
    """Sentences for the terminal and the report, on what was really measured."""
    usual = vars(SamplingParams(seed=0))
    stated = [name for name, value in sampling.items() if name in ("temperature", "max_tokens") or value != usual[name]]
    notes = [f"Sampling: {'; '.join(_describe(name, sampling[name], len(work)) for name in stated)}."]
    if logged := sum(prompt.server_defaults for prompt in work.prompts):
        notes.append(f"{logged:,} of the prompts are logged requests, and ran with the server's defaults.")
    if work.skipped_rows:
        notes.append(f"Skipped {work.skipped_rows:,} bad row{'s' * (work.skipped_rows != 1)} of the prompt file.")
    if unused := describe_unused_fields(work.prompts):
        notes.append(unused)
    if any(prompt.lengths for prompt in work.prompts):
        notes.append(
            "The prompts come from a length trace and are filled with other text, so draft acceptance, and the "
            "speed-ups that depend on it, are not those of your own traffic."
        )
    return notes


def _describe(name: str, used: Any, total: int) -> str:
    if name in _TEXT_SETTINGS:
        count = used.get("set_in_prompts", total) if isinstance(used, dict) else total
        return f"{'a grammar, tools or a schema' if name == 'grammar' else name} in {count:,} of {total:,} prompts"
    if not isinstance(used, dict):
        return f"{name} {_format_value(used)}"
    if "min" in used:
        return f"{name} from {_format_value(used['min'])} to {_format_value(used['max'])}"
    counts = used["prompts_by_value"].items()
    return f"{name} " + ", ".join(f"{value} ({count:,} prompt{'s' * (count != 1)})" for value, count in counts)


def _format_value(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else "unset" if value is None else str(value).lower()


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # run from a checkout
        return None
