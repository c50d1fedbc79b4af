"""Chooses the methods and the decoder settings that a sweep searches. None of them changes the model's text."""

from typing import Any

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.registry.method import all_methods, find_method
from outrider.pipelines.speculative.head_detection import method_for_head
from outrider.platform.backends.loader import known_backend
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from outrider.platform.text.tokenizer import Tokenizer
from outrider.tuning.bench.workload import LoadPattern
from outrider.tuning.method_config import BASELINE, MethodConfig
from outrider.tuning.replay.profile import named_head

_TRIMMED_VOCABULARY = 32_768


def choose_methods(decoder: Decoder, config: DecoderConfig) -> list[str]:
    """The exact methods that are worth trying with these models and devices, the likeliest winner first.

    `config` has the placement that the user asked for. Each method is checked against the models, without weights.
    """
    if decoder.checkpoint.denoiser_spec:
        names = [method.name for method in all_methods() if method.family == "diffusion"]
    elif head := named_head(decoder):
        names = ["auto", method_for_head(head)]
    elif (draft := decoder.draft_checkpoint) and decoder.tokenizer.vocab_differences(Tokenizer(draft)):
        names = ["heterogeneous-vocab-sd", "suffix-decoding"]
    elif config.draft:
        names = ["auto", "speculative", "suffix-decoding"]
        names += ["saguaro", "pearl"] if config.devices != 1 else []  # they draft on another device while verifying
    else:
        names = ["auto", "suffix-decoding", "prompt-lookup"]
    return [name for name in names if _is_exact_and_runs(decoder, MethodConfig(name, config.options))] or [BASELINE]


def _is_exact_and_runs(decoder: Decoder, candidate: MethodConfig) -> bool:
    try:
        decoder.check(candidate.apply_to(decoder.config))
        return candidate.exactness == "exact"
    except InputError:
        return False


def choose_settings(decoder: Decoder, config: DecoderConfig, methods: list[str], load: LoadPattern) -> dict[str, Any]:
    """The choices of each decoder setting that may matter here, with the default first. A given setting is kept."""
    if decoder.checkpoint.denoiser_spec:
        return {}
    choices: dict[str, Any] = {}
    drafts = config.draft and any(find_method(name).draft_model != "unused" for name in methods)
    if drafts and (draft := decoder.draft_checkpoint):
        is_quantized = bool(draft.quantization_config or draft.gguf_path)
        if "draft" not in config.quantization and not is_quantized and known_backend(draft, config) == "c":
            choices["quantization"] = {"draft": ["int8", "int5", "int4"]}
        if config.draft_vocabulary is None and draft.vocab_size >= 2 * _TRIMMED_VOCABULARY:
            choices["draft_vocabulary"] = [None, _TRIMMED_VOCABULARY]
    if not load.is_serial and config.prefill_chunk is None:  # a prompt's chunk delays the other requests' tokens
        choices["prefill_chunk"] = [None, 64, 1024]
    return choices
