"""The published layouts of EAGLE and EAGLE-3 heads: the authors', vLLM's, and that of the speculators library."""

import re
from contextlib import suppress
from typing import Any, Literal

from torch import Tensor
from transformers import AutoConfig

from outrider.platform.errors import InputError, first_line
from outrider.platform.models.checkpoint import Checkpoint
from outrider.platform.models.decoder import check_native, is_native
from outrider.platform.models.head_files import HeadFiles
from outrider.platform.models.head_reader import HeadReader, token_ids

Version = Literal[1, 3]

ANCHORS_KEY = "eagle_aux_hidden_state_layer_ids"
_SPECULATORS: dict[str, Version] = {"eagle": 1, "eagle3": 3, "peagle": 3}
_RENAMED = {r"model\.": "", r"midlayer\.|transformer\.": "layers.0.", r"fusion_fc\.": "fc."}  # at a name's start
_SWITCHES = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_ONLY = {  # flags of which just this value is implemented
    "add_para_norm": False,
    "is_causal": True,
    "layernorms": False,
    "logit_scale": 1,
    "parallel_drafting": False,
    "pard_token": None,
    "quantization_config": None,
    "use_aux_norm": False,
}


def eagle_version(files: HeadFiles) -> Version | None:
    """The authors' configs are those of any one-layer model, so only then are the tensors' names looked at."""
    config = files.config
    if "speculators_model_type" in config:
        return _SPECULATORS.get(str(config["speculators_model_type"]))
    if named := re.search("eagle(3?)", str(config.get("architectures")).lower()):
        return 3 if named[1] else 1
    names: list[str] = []
    if config.get("num_hidden_layers") == 1:
        with suppress(InputError):  # whatever loads it next will say what is wrong
            names = [_usual_name(name) for name in files.tensors()]
    if "layers.0.hidden_norm.weight" in names:
        return 3
    return 1 if "fc.weight" in names and "hidden_norm.weight" not in names else None


class EagleFile:
    """A head's settings, checked against its target, and its tensors under vLLM's names."""

    def __init__(self, files: HeadFiles, target: Checkpoint, version: Version) -> None:
        self.name, self.target, self.version = files.name, target, version
        check_native(target, method := "eagle3" if version == 3 else "eagle")
        is_nested = "speculators_model_type" in files.config
        layer = self._section(files.config, "transformer_layer_config") if is_nested else files.config
        settings = {"norm_before_residual": is_nested and version == 3} | layer | files.config
        settings |= self._section(files.config, "eagle_config")
        self._check_flags(settings)
        self.switches = {name for name in _SWITCHES if settings.get(name)}
        self.config = self._layer_config(layer)
        self._check_sizes(settings.get("target_hidden_size") or self.config.hidden_size)
        self.sliding_windows = self._sliding_windows()
        self.anchors = self._anchors(layer | files.config) if version == 3 else (target.layers,)

        self.reader = HeadReader(files, target, method, files.tensors(), _usual_name)
        self.token_ids = self._token_ids(settings.get("draft_vocab_size") or target.vocabulary)

    def _section(self, config: dict[str, Any], key: str) -> dict[str, Any]:
        if not isinstance(section := config.get(key) or {}, dict):
            raise InputError(f"{key} in config.json of {self.name} must be an object.")
        return section

    def _check_flags(self, settings: dict[str, Any]) -> None:
        only = _ONLY | {"speculators_model_type": "eagle3", "use_aux_hidden_state": True}
        if self.version == 1:
            only = _ONLY | dict.fromkeys(_SWITCHES, False)
        for flag, value in only.items():
            if (found := settings.get(flag)) not in (None, value):
                raise InputError(f"{self.name} sets {flag}: {found}, which is not implemented. Use a head without it.")

    def _layer_config(self, layer: dict[str, Any]) -> Any:
        """With no `rope_theta` the base is 10,000, as it was in the authors' training, whatever the target's."""
        values = {"num_hidden_layers": 1} | layer
        if (kind := values.pop("model_type", "llama")) not in ("llama", "qwen2", "qwen3"):
            raise InputError(
                f"{self.name} sets model_type: {kind}, which is not implemented. Use a Llama or Qwen head."
            )
        try:
            config = AutoConfig.for_model(kind, **values)
        except Exception as error:  # transformers has no one type for a config that it cannot read
            raise InputError(f"transformers cannot read the config of {self.name}: {first_line(error)}") from None
        if not is_native(config):
            raise InputError(
                f"{self.name} sets hidden_act: {config.hidden_act} and rope_parameters: {config.rope_parameters}. "
                "Only silu, with a static rotation of whole heads, is implemented."
            )
        return config

    def _check_sizes(self, target_width: Any) -> None:
        target = self.target
        sizes = {"hidden size": (target_width, target.config.hidden_size)}
        sizes["vocabulary"] = self.config.vocab_size, target.vocabulary
        for what, (expected, found) in sizes.items():
            if expected != found:
                raise InputError(
                    f"{self.name} was made for a target whose {what} is {expected}, and that of {target.name} is "
                    f"{found}. Use a head that was trained for this model."
                )

    def _sliding_windows(self) -> list[int | None]:
        """For each of the head's layers, how many positions it attends to, or None for all of them."""
        config, depth = self.config, self.config.num_hidden_layers
        default = "sliding_attention" if getattr(config, "use_sliding_window", False) else "full_attention"
        kinds, size = getattr(config, "layer_types", None) or [default] * depth, getattr(config, "sliding_window", None)
        if len(kinds) != depth or set(kinds) - {"full_attention", "sliding_attention"}:
            raise InputError(
                f"layer_types of {self.name} must give its {depth} layers full_attention or sliding_attention."
            )
        if "sliding_attention" in kinds and not (type(size) is int and size > 0):
            raise InputError(f"{self.name} has sliding layers, so its sliding_window must be above 0, not {size!r}.")
        return [size if kind == "sliding_attention" else None for kind in kinds]

    def _anchors(self, settings: dict[str, Any]) -> tuple[int, ...]:
        """The target's layers whose inputs the head reads.

        Under `eagle_config`, SpecForge and SGLang list the layers whose outputs it reads, so those ids are one lower.
        """
        outputs, depth = self._section(settings, "eagle_config").get(ANCHORS_KEY), self.target.layers
        stated, shift = (outputs, 1) if outputs else (settings.get(ANCHORS_KEY) or [2, depth // 2, depth - 3], 0)
        last = depth - shift
        if not isinstance(stated, list) or not all(type(layer) is int and 0 <= layer <= last for layer in stated):
            raise InputError(
                f"{self.name} reads the layers {stated} ({ANCHORS_KEY}), and {self.target.name} has 0 to {last}. "
                "Use a head that was trained for this model."
            )
        return tuple(layer + shift for layer in stated)

    def _token_ids(self, size: Any) -> Tensor | None:
        """The target's id for each logit, or None if they are the same."""
        if size == self.target.vocabulary:
            return None
        if (ids := token_ids(self.reader.tensors.get("d2t"), size, self.target.vocabulary, offsets=True)) is None:
            raise self.reader.misfit(f"tensor d2t must lead to {size} (draft_vocab_size) different tokens")
        return ids


def _usual_name(name: str) -> str:
    for start, usual in _RENAMED.items():
        name = re.sub(f"^({start})", usual, name)
    return name
