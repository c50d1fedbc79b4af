"""Which of our methods and options vLLM can run, and its names for them. docs/guides/evaluation.md has the differences."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from outrider.pipelines.registry.method import Method, find_method
from outrider.platform.core.errors import InputError

log = logging.getLogger(__name__)

VERSION = "0.35.0"  # whose source was read. Nothing here has been run on vLLM


@dataclass(frozen=True)
class _VllmMethod:
    method: str
    keys: Mapping[str, str] = field(default_factory=dict)  # vLLM's name for each option, besides the draft's length
    fixed_options: Mapping[str, Any] = field(
        default_factory=dict
    )  # options that it lacks, at the value that is most like it


_RULES = {  # its settings for each of our rules. Matching is its default, with greedy drafts
    "match": {},
    "rejection": {"draft_sample_method": "probabilistic"},
    "block": {"draft_sample_method": "probabilistic", "rejection_sample_method": "block"},
}
_VLLM_METHODS = {
    "speculative": _VllmMethod("draft_model", fixed_options={"min_confidence": 0.0}),
    "prompt-lookup": _VllmMethod("ngram", {"min_ngram": "prompt_lookup_min", "max_ngram": "prompt_lookup_max"}),
    "suffix-decoding": _VllmMethod(
        "suffix",
        {"max_match": "suffix_decoding_max_tree_depth", "corpus_tokens": "suffix_decoding_corpus_tokens"},
        # vLLM accepts a factor and a least probability, but ignores them and drafts a whole chain every time.
        {"tree": False, "max_spec_factor": 256.0, "max_spec_offset": 0.0, "min_token_prob": 0.0},
    ),
}
METHODS = tuple(_VLLM_METHODS)


def restrict_space(methods: Sequence[str], space: Mapping[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """A sweep file's `methods` and `space`, cut to what vLLM can run. No methods means all that it has."""
    asked = [find_method(name) for name in methods or _VLLM_METHODS]
    kept = [method for method in asked if method.name in _VLLM_METHODS or method.name == "plain"]
    dropped = [method for method in asked if method not in kept]
    if not any(method.name in _VLLM_METHODS for method in kept):
        raise InputError(f"That leaves vLLM nothing to tune. Put any of {', '.join(_VLLM_METHODS)} in methods.")
    if dropped:
        log.info("Leaving out %s, which vLLM cannot run.", ", ".join(method.name for method in dropped))
    idle = _keys_of(dropped, space) - _keys_of(kept, space)  # a mistyped key stays, for the sweep to refuse
    cut = {key: given for key, given in space.items() if key not in idle}
    for method in kept:
        own = cut.get(method.name, {})
        if (
            method.name in _VLLM_METHODS
            and isinstance(own, Mapping)
            and (pins := _fixed_options(method.name, {**cut, **own}))
        ):
            cut[method.name] = {**own, **pins}
    return [method.name for method in kept], cut


def speculative_config(
    method: str, options: Mapping[str, Any], draft: str | None, draft_revision: str | None = None
) -> dict[str, Any] | None:
    """What vLLM's `--speculative-config` takes. Plain decoding has none."""
    ours = find_method(method)
    if ours.name == "plain":
        return None
    if ours.name not in _VLLM_METHODS:
        raise InputError(f"vLLM cannot run {ours.name}. Choose from: {', '.join(_VLLM_METHODS)}.")
    theirs, values = _VLLM_METHODS[ours.name], ours.configure(options)
    _fixed_options(ours.name, options)
    config = {"method": theirs.method, "num_speculative_tokens": values.draft_length}
    config |= {key: getattr(values, option) for option, key in theirs.keys.items()}  # its defaults are not ours
    config |= _RULES[getattr(values, "rule", "match")]
    if ours.draft_model == "required":
        if not draft:
            raise InputError(f"{ours.name} needs a draft model. Name one with --draft.")
        config |= {"model": draft} | ({"revision": draft_revision} if draft_revision else {})
    return config


def _fixed_options(method: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that vLLM lacks. Refuses any other value, choices or range for one of them."""
    pins = _VLLM_METHODS[method].fixed_options
    for key, pin in pins.items():
        if given.get(key, pin) not in (pin, [pin], {"low": pin, "high": pin}):
            raise InputError(
                f"vLLM cannot run {method} with {key}: {given[key]}. Leave it out, or set it to {str(pin).lower()}."
            )
    return dict(pins)


def _keys_of(methods: Sequence[Method], space: Mapping[str, Any]) -> set[str]:
    """The keys of a space that would belong to these methods."""
    fixed = {key: given for key, given in space.items() if isinstance(given, str)}  # a chosen part brings options
    return {key for method in methods for key in (method.name, *method.aliases, *method.describe_options(fixed))}
