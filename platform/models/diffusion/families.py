"""The families of diffusion models. Each is recognised by its config.json, and runs as a standard architecture."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, get_args

from transformers import AutoConfig

from outrider.platform.core.errors import InputError
from outrider.platform.core.files import refuse_newer_version
from outrider.platform.models.diffusion import llada
from outrider.platform.models.diffusion.spec import AttentionKind, BlockGrid, DenoiserSpec

DENOISER_KEY, DENOISER_FORMAT_VERSION = "outrider_denoiser", 1
ORACLE_KEY = "outrider_oracle"

_CHAT_ML = ("<|im_end|>", "<|endoftext|>")
_REMOTE_CODE_KEYS = {
    "model_type",
    "architectures",
    "auto_map",
    "attn_implementation",
    "_attn_implementation",
    "use_cache",
}


def _without_remote_code(name: str, settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in _REMOTE_CODE_KEYS}


@dataclass(frozen=True, kw_only=True)
class DenoiserFamily:
    """How to read one family's checkpoints as a standard transformers model, without their remote code."""

    spec: DenoiserSpec  # its mask id is the last resort, after the config's and the tokenizer's
    base_model_type: str | None = None  # the equivalent model type, if transformers does not know the family's own
    block_key: str | None = None  # the config key that states the trained block size
    stop_tokens: tuple[str, ...] = ()  # end tokens that the config may leave out
    base_settings: Callable[[str, dict[str, Any]], dict[str, Any]] = _without_remote_code
    stored_name: Callable[[str], str] = str  # maps a standard tensor name to the family's own

    def config(self, name: str, settings: dict[str, Any]) -> Any:
        assert self.base_model_type
        config = AutoConfig.for_model(self.base_model_type, **self.base_settings(name, settings))
        # transformers has moved this setting, and a default in its place would give plausible nonsense.
        stated, taken = settings.get("rope_theta"), config.rope_parameters["rope_theta"]
        if stated not in (None, taken):
            raise InputError(f"{name} has rope_theta {stated}, but transformers took {taken}. State it only once.")
        return config


_LLADA = DenoiserFamily(
    spec=DenoiserSpec(mask_id=None, attention="full"),
    base_model_type="llama",
    stop_tokens=("<|eot_id|>", "<|endoftext|>"),
    base_settings=llada.llama_settings,
    stored_name=llada.stored_name,
)
_DREAM = DenoiserFamily(
    spec=DenoiserSpec(mask_id=None, attention="full", shifted=True), base_model_type="qwen2", stop_tokens=_CHAT_ML
)
_SDAR = DenoiserFamily(
    spec=DenoiserSpec(mask_id=151669, attention="block", grid="absolute", block_size=4),
    base_model_type="qwen3",
    block_key="block_size",
    stop_tokens=_CHAT_ML,
)
_FAST_DLLM_V2 = DenoiserFamily(
    spec=DenoiserSpec(mask_id=151665, attention="block", shifted=True, grid="absolute", block_size=32),
    base_model_type="qwen2",
    block_key="bd_size",
    stop_tokens=("<|im_end|>",),
)
_A2D = DenoiserFamily(
    spec=DenoiserSpec(mask_id=None, attention=None, grid="prompt-end", block_size=32),
    stop_tokens=(*_CHAT_ML, "<|eot_id|>"),
)
_MASKED_LM = DenoiserFamily(spec=DenoiserSpec(mask_id=None, attention="full", infills=True))

_NAMES = [  # the architecture, and the model type
    (("LLaDAModelLM", "llada"), _LLADA),
    (("DreamModel", "Dream"), _DREAM),
    (("SDARForCausalLM", "sdar"), _SDAR),
    (("Fast_dLLM_QwenForCausalLM", "Fast_dLLM_Qwen"), _FAST_DLLM_V2),
    (("A2DLlamaLMHeadModel", "a2d-llama"), replace(_A2D, base_model_type="llama")),
    (("A2DQwen2LMHeadModel", "a2d-qwen2"), replace(_A2D, base_model_type="qwen2")),
    (("A2DQwen3LMHeadModel", "a2d-qwen3"), replace(_A2D, base_model_type="qwen3")),
    (("BertForMaskedLM", "BertForPreTraining", "RobertaForMaskedLM"), _MASKED_LM),  # their types have other heads too
]
_FAMILIES = {name.lower(): family for names, family in _NAMES for name in names}
_EQUIVALENT_TYPES = {"mimo": "qwen2"}
_MIXTURES_OF_EXPERTS = {"lladamoemodellm", "llada2moemodellm", "sdarmoeforcausallm", "llada2_moe", "sdar_moe"}


def detect_denoiser_family(name: str, settings: dict[str, Any]) -> DenoiserFamily | None:
    """The family of a config.json, with that file's block size. Returns None for a causal model."""
    if isinstance(oracle := settings.get(ORACLE_KEY), dict):
        refuse_newer_version(f"{ORACLE_KEY} in config.json of {name}", oracle.get("version"), DENOISER_FORMAT_VERSION)
    if DENOISER_KEY in settings:
        return DenoiserFamily(spec=_own_format(name, settings[DENOISER_KEY]))
    architectures = settings.get("architectures")
    for label in map(str, [*(architectures if isinstance(architectures, list) else ()), settings.get("model_type")]):
        if label.lower() in _MIXTURES_OF_EXPERTS:
            raise InputError(
                f"{name} is a {label}, a mixture of experts, which is not supported. "
                "Use a dense diffusion model, such as LLaDA-8B, Dream or SDAR."
            )
        if family := _FAMILIES.get(label.lower()):
            if family.block_key is None or (size := settings.get(family.block_key)) is None:
                return family
            if not _is_count(size):
                raise InputError(f"{family.block_key} of {name} must be a whole number above 0, not {size!r}.")
            return replace(family, spec=replace(family.spec, block_size=size))
    return None


def equivalent_config(name: str, settings: dict[str, Any]) -> Any:
    """The standard config of a causal model whose remote code only adds a head to it. None for any other model."""
    model_type = _EQUIVALENT_TYPES.get(str(settings.get("model_type")))
    return model_type and AutoConfig.for_model(model_type, **_without_remote_code(name, settings))


def _own_format(name: str, stated: Any) -> DenoiserSpec:
    where = f"{DENOISER_KEY} in config.json of {name}"
    if not isinstance(stated, dict) or not _is_count(stated.get("version")):
        raise InputError(f"{where} must be an object with a version, such as {DENOISER_FORMAT_VERSION}.")
    values: dict[str, Any] = {"mask_id": None, "attention": None} | stated
    refuse_newer_version(where, values.pop("version"), DENOISER_FORMAT_VERSION)
    if unknown := values.keys() - {field.name for field in fields(DenoiserSpec)}:
        raise InputError(f"{where} has an unknown setting, {min(unknown)}. Remove it.")
    spec = DenoiserSpec(**values)
    valid = {
        "attention": spec.attention in (None, *get_args(AttentionKind)),
        "grid": spec.grid in get_args(BlockGrid),
        "shifted": isinstance(spec.shifted, bool),
        "block_size": spec.block_size is None or _is_count(spec.block_size),
        "canvas": spec.canvas is None or _is_count(spec.canvas),
        "infills": spec.infills is False,
    }
    if wrong := [key for key, fits in valid.items() if not fits]:
        raise InputError(f"{where} cannot have {wrong[0]}: {values[wrong[0]]!r}. Correct it, or leave it out.")
    return spec


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0
