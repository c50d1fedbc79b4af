"""Maps outrider's methods and options to vLLM's `speculative_config`.

The mapping was read from the source of vLLM 0.35.0, and has not been run on vLLM. docs/guides/evaluation.md lists where
the two engines differ.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from outrider.pipelines.registry.method import Method, find_method
from outrider.platform.core.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _VllmMethod:
    method: str
    keys: Mapping[str, str] = field(default_factory=dict)  # vLLM's name for each option, besides the draft's length
    # The options that vLLM lacks, each at the value that is closest to vLLM's behaviour.
    fixed_options: Mapping[str, Any] = field(default_factory=dict)


_RULES = {  # vLLM's settings for each acceptance rule. Its default is to match greedy drafts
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
        # vLLM accepts a factor and a minimum probability, but ignores them and drafts a whole chain every time.
        {"tree": False, "max_spec_factor": 256.0, "max_spec_offset": 0.0, "min_token_prob": 0.0},
    ),
}
METHODS = tuple(_VLLM_METHODS)


def restrict_space(methods: Sequence[str], space: Mapping[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """Restricts a sweep file's `methods` and `space` to what vLLM can run. Empty `methods` means all that it can."""
    requested = [find_method(name) for name in methods or _VLLM_METHODS]
    kept = [method for method in requested if method.name in _VLLM_METHODS or method.name == "plain"]
    dropped = [method for method in requested if method not in kept]
    if not any(method.name in _VLLM_METHODS for method in kept):
        raise InputError(f"That leaves vLLM nothing to tune. Put any of {', '.join(_VLLM_METHODS)} in methods.")
    if dropped:
        log.info("Leaving out %s, which vLLM cannot run.", ", ".join(method.name for method in dropped))
    unused = _keys_of(dropped, space) - _keys_of(kept, space)  # a mistyped key stays, for the sweep to refuse
    restricted = {key: given for key, given in space.items() if key not in unused}
    for method in kept:
        method_space = restricted.get(method.name, {})
        is_mapped = method.name in _VLLM_METHODS and isinstance(method_space, Mapping)
        if is_mapped and (fixed := _fixed_options(method.name, {**restricted, **method_space})):
            restricted[method.name] = {**method_space, **fixed}
    return [method.name for method in kept], restricted


def speculative_config(
    method: str, options: Mapping[str, Any], draft: str | None, draft_revision: str | None = None
) -> dict[str, Any] | None:
    """The value for vLLM's `--speculative-config`, or None for plain decoding."""
    declared = find_method(method)
    if declared.name == "plain":
        return None
    if declared.name not in _VLLM_METHODS:
        raise InputError(f"vLLM cannot run {declared.name}. Choose from: {', '.join(_VLLM_METHODS)}.")
    mapping, values = _VLLM_METHODS[declared.name], declared.configure(options)
    _fixed_options(declared.name, options)
    config = {"method": mapping.method, "num_speculative_tokens": values.draft_length}
    config |= {key: getattr(values, option) for option, key in mapping.keys.items()}  # vLLM has other defaults
    if (rule := getattr(values, "rule", "match")) not in _RULES:
        raise InputError(f"vLLM cannot run the rule {rule}. Choose from: {', '.join(_RULES)}.")
    config |= _RULES[rule]
    if declared.draft_model == "required":
        if not draft:
            raise InputError(f"{declared.name} needs a draft model. Name one with --draft.")
        config |= {"model": draft} | ({"revision": draft_revision} if draft_revision else {})
    return config


def _fixed_options(method: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The fixed value of each option that vLLM lacks. Refuses any other value, choices or range for such an option."""
    fixed = _VLLM_METHODS[method].fixed_options
    for key, value in fixed.items():
        if given.get(key, value) not in (value, [value], {"low": value, "high": value}):
            raise InputError(
                f"vLLM cannot run {method} with {key}: {given[key]}. Leave it out, or set it to {str(value).lower()}."
            )
    return dict(fixed)


def _keys_of(methods: Sequence[Method], space: Mapping[str, Any]) -> set[str]:
    """The keys of a space that would belong to these methods."""
    fixed = {key: given for key, given in space.items() if isinstance(given, str)}  # a chosen part adds options
    return {key for method in methods for key in (method.name, *method.aliases, *method.describe_options(fixed))}
