"""The published layouts of EAGLE and EAGLE-3 heads: the authors', vLLM's, and that of the speculators library.

An EAGLE head's tensors, as the operations of a native program.

EAGLE and EAGLE-3 heads on the native back ends. Rows are prepared in numpy, which wakes no threads.

EAGLE and EAGLE-3: a decoder layer that carries the target's states on, a token at a time.
"""

import math
import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig

from outrider.platform.backends.loader import ModelPlan, load_program, weight_format
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.core.errors import InputError, first_line
from outrider.platform.core.model import Model
from outrider.platform.core.segments import OutputSpec, Readout, Segment
from outrider.platform.models.architectures.base import head_dim
from outrider.platform.models.builder import (
    buffer_widths,
    check_native,
    check_shape,
    embedding_table,
    lm_head_name,
    rope_frequencies,
)
from outrider.platform.models.draft.autoregressive import AutoregressiveHeadModel, Rows
from outrider.platform.models.draft.head import DraftHead, HeadFiles, HeadReader, reduced_token_ids
from outrider.platform.models.draft.layers import LinearLayer, rms_norm
from outrider.platform.models.embedding import NumpyEmbedding
from outrider.platform.models.ops import (
    Attention,
    Buffer,
    CaptureHidden,
    Linear,
    Op,
    Program,
    RMSNorm,
    RopeAndCache,
    SelectRows,
    SiluAndMul,
)
from outrider.platform.models.registry import is_native

EagleVersion = Literal[1, 3]

AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"
_SPECULATORS: dict[str, EagleVersion] = {"eagle": 1, "eagle3": 3, "peagle": 3}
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


def eagle_version(files: HeadFiles) -> EagleVersion | None:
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


class EagleConfig:
    """A head's settings, checked against its target, and its tensors under vLLM's names."""

    def __init__(self, files: HeadFiles, target: Checkpoint, version: EagleVersion) -> None:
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
        self.aux_layers = self._anchors(layer | files.config) if version == 3 else (target.num_layers,)

        self.reader = HeadReader(files, target, method, files.tensors(), _usual_name)
        self.token_ids = self._token_ids(settings.get("draft_vocab_size") or target.vocab_size)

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
        sizes["vocabulary"] = self.config.vocab_size, target.vocab_size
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
        outputs, depth = self._section(settings, "eagle_config").get(AUX_LAYERS_KEY), self.target.num_layers
        stated, shift = (outputs, 1) if outputs else (settings.get(AUX_LAYERS_KEY) or [2, depth // 2, depth - 3], 0)
        last = depth - shift
        if not isinstance(stated, list) or not all(type(layer) is int and 0 <= layer <= last for layer in stated):
            raise InputError(
                f"{self.name} reads the layers {stated} ({AUX_LAYERS_KEY}), and {self.target.name} has 0 to {last}. "
                "Use a head that was trained for this model."
            )
        return tuple(layer + shift for layer in stated)

    def _token_ids(self, size: Any) -> Tensor | None:
        """The target's id for each logit, or None if they are the same."""
        if size == self.target.vocab_size:
            return None
        if (
            ids := reduced_token_ids(self.reader.tensors.get("d2t"), size, self.target.vocab_size, offsets=True)
        ) is None:
            raise self.reader.mismatch_error(f"tensor d2t must lead to {size} (draft_vocab_size) different tokens")
        return ids


def _usual_name(name: str) -> str:
    for start, usual in _RENAMED.items():
        name = re.sub(f"^({start})", usual, name)
    return name


class EagleWeights:
    """Making one checks every tensor, and copies none. The target's are read only by `embedding` and `program`."""

    def __init__(self, file: EagleConfig) -> None:
        check_shape(file)
        self.file, reader, config, switches = file, file.reader, file.config, file.switches
        self.hidden_size = width = config.hidden_size
        self.num_layers: int = config.num_hidden_layers
        self._widths, tapped = buffer_widths(config), file.target.config.hidden_size
        if file.token_ids is not None:
            self._widths[Buffer.LOGITS] = len(file.token_ids)

        inputs = len(file.aux_layers) * tapped if file.version == 3 else 2 * tapped
        self.fc = reader.linear("fc", width, inputs)
        self.whole_gains = reader.take("input_norm.weight", inputs) if "norm_before_fc" in switches else None
        each = [
            reader.take(f"fc_norm.{i}.weight", tapped) for i in range(len(file.aux_layers)) if "fc_norm" in switches
        ]
        self.anchor_gains = torch.stack(each) if each else None

        own_table = reader.optional if width == tapped else reader.take
        self._table = own_table("embed_tokens.weight", file.target.vocab_size, width)
        own_head = reader.optional if width == tapped and file.version == 1 and file.token_ids is None else reader.take
        self._head = own_head("lm_head.weight", self._widths[Buffer.LOGITS], width)
        for _ in self._ops(dry=True):
            pass
        reader.check_all_used(unused="d2t|t2d|.*inv_freq")

    @property
    def parameters(self) -> int:
        """That a token is multiplied by."""
        apart = ("embed_tokens.weight", "lm_head.weight")
        own = [tensor for key, tensor in self.file.reader.tensors.items() if tensor.ndim == 2 and key not in apart]
        return sum(map(Tensor.numel, own)) + self._widths[Buffer.LOGITS] * self.hidden_size

    def gains(self, norm: str, layer: int = 0) -> Tensor:
        return self.file.reader.take(f"layers.{layer}.{norm}.weight", self.hidden_size)

    def embedding(self) -> Tensor:
        return embedding_table(self.file.target) if self._table is None else self._table

    def program(self) -> Program:
        """EAGLE-3's is fed a state and a normed embedding, and EAGLE's what `fc` makes of the two."""
        config, (frequencies, rope_scale) = self.file.config, rope_frequencies(self.file.config)
        return Program(
            layers=range(self.num_layers),
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            head_dim=head_dim(config),
            widths=self._widths,
            rms_norm_eps=config.rms_norm_eps,
            inv_freq=frequencies,
            rope_scale=rope_scale,
            max_model_len=self.file.target.max_model_len,
            embedding=None,
            output=Buffer.NORMED if self.file.version == 3 else Buffer.LOGITS,  # EAGLE has no final norm
            ops=self._ops(dry=False),
            paired=self.file.version == 3,
        )

    def _ops(self, dry: bool) -> Iterator[Op]:
        file, reader, widths, dim = self.file, self.file.reader, self._widths, head_dim(self.file.config)
        keys, inner = file.config.num_key_value_heads * dim, widths[Buffer.ACTIVATED]
        qkv = {"q_proj": widths[Buffer.ATTENDED], "k_proj": keys, "v_proj": keys}

        def joined(prefix: str, inputs: int, **outputs: int) -> tuple[Tensor, Tensor | None]:
            weights = [reader.take(f"{prefix}{name}.weight", size, inputs) for name, size in outputs.items()]
            is_biased = any(f"{prefix}{name}.bias" in reader for name in outputs)
            biases = [reader.take(f"{prefix}{name}.bias", size) for name, size in outputs.items() if is_biased]
            return weights[0] if dry else torch.cat(weights), torch.cat(biases) if biases else None

        for layer in range(self.num_layers):
            attention, mlp = f"layers.{layer}.self_attn.", f"layers.{layer}.mlp."
            yield CaptureHidden(Buffer.HIDDEN, layer)
            if layer:
                yield RMSNorm(Buffer.HIDDEN, Buffer.NORMED, self.gains("input_layernorm", layer))
                yield Linear(Buffer.NORMED, Buffer.QKV, *joined(attention, self.hidden_size, **qkv))
            elif file.version == 1:
                yield Linear(Buffer.HIDDEN, Buffer.QKV, *joined(attention, self.hidden_size, **qkv))
            else:
                yield from self._paired(*joined(attention, 2 * self.hidden_size, **qkv))
            head_norms = ("q_norm", "k_norm") if file.config.model_type == "qwen3" else ()
            yield RopeAndCache(
                Buffer.QKV, layer, *(reader.take(f"{attention}{name}.weight", dim) for name in head_norms)
            )
            yield Attention(Buffer.QKV, Buffer.ATTENDED, layer, file.sliding_windows[layer])
            if layer == self.num_layers - 1:
                yield SelectRows((Buffer.HIDDEN, Buffer.ATTENDED), unless_captured=self.num_layers)
            yield Linear(
                Buffer.ATTENDED, Buffer.HIDDEN, *joined(attention, qkv["q_proj"], o_proj=self.hidden_size), True
            )
            yield RMSNorm(Buffer.HIDDEN, Buffer.NORMED, self.gains("post_attention_layernorm", layer))
            yield Linear(Buffer.NORMED, Buffer.GATE_UP, *joined(mlp, self.hidden_size, gate_proj=inner, up_proj=inner))
            yield SiluAndMul(Buffer.GATE_UP, Buffer.ACTIVATED)
            yield Linear(Buffer.ACTIVATED, Buffer.HIDDEN, *joined(mlp, inner, down_proj=self.hidden_size), True)
        yield CaptureHidden(Buffer.HIDDEN, self.num_layers)
        yield SelectRows((Buffer.HIDDEN,))
        if file.version == 3:
            yield RMSNorm(Buffer.HIDDEN, Buffer.NORMED, reader.take("norm.weight", self.hidden_size))
        if not dry:
            yield Linear(Buffer.NORMED if file.version == 3 else Buffer.HIDDEN, Buffer.LOGITS, self._sorted_head())

    def _paired(self, weight: Tensor, bias: Tensor | None) -> Iterator[Op]:
        """The product over the embedding and the state side by side is the sum of one over each."""
        of_token, of_state = (half.contiguous() for half in weight.chunk(2, 1))
        _, gains = self.gains("input_layernorm"), self.gains("hidden_norm")
        yield Linear(Buffer.NORMED, Buffer.QKV, of_token, bias)
        if "norm_before_residual" in self.file.switches:  # then the state comes normed
            yield Linear(Buffer.HIDDEN, Buffer.QKV, of_state, accumulate=True)
        else:
            yield RMSNorm(Buffer.HIDDEN, Buffer.NORMED, gains)
            yield Linear(Buffer.NORMED, Buffer.QKV, of_state, accumulate=True)

    def _sorted_head(self) -> Tensor:
        """In the order of the target's ids."""
        target, ids = self.file.target, self.file.token_ids
        if self._head is None:
            return target.read(lm_head_name(target), target.vocab_size, self.hidden_size)
        return self._head.contiguous() if ids is None else self._head[ids.argsort()]


class _Eagle(AutoregressiveHeadModel):
    def __init__(self, weights: EagleWeights, plan: ModelPlan) -> None:
        file, program = weights.file, weights.program()
        target, ids = file.target, None if file.token_ids is None else sorted(file.token_ids.tolist())
        body = load_program(program, plan, weight_format(target, plan))
        super().__init__(body, file.aux_layers, weights.hidden_size, target.vocab_size, ids)
        self._embedding, self._epsilon = NumpyEmbedding(weights.embedding()), program.rms_norm_eps
        self._last = None if "norm_output" in file.switches else weights.num_layers  # the tap that holds the next state
        self._fc = LinearLayer.unquantized(weights.fc, target, plan)
        self.weight_bytes += self._fc.model.weight_bytes

    def forward(self, segments: Sequence[Segment], states: Rows) -> list[tuple[Readout, Rows]]:
        rows, fed, start = self._inputs(self._embedding[[t for s in segments for t in s.tokens]], states), [], 0
        for segment in segments:
            inputs, start = torch.from_numpy(rows[start : start + len(segment)]), start + len(segment)
            fed.append(replace(segment, input_hidden_states=inputs, output_spec=self._ask(segment.output_spec)))
        return [(own, self._states(s.output_spec, own)) for s, own in zip(segments, self._run_body(fed), strict=True)]

    @abstractmethod
    def _inputs(self, embeddings: Rows, states: Rows) -> Rows:
        """What the program is fed."""

    def _ask(self, want: OutputSpec) -> OutputSpec:
        if not want.rows:
            return want
        return (
            replace(want, hidden_states=True) if self._last is None else replace(want, aux_hidden_layers=(self._last,))
        )

    def _states(self, want: OutputSpec, readout: Readout) -> Rows:
        if readout.hidden_states is not None:
            return readout.hidden_states.numpy(force=True)
        if self._last in readout.aux_hidden_states:
            return readout.aux_hidden_states[self._last].numpy(force=True).take(want.rows, 0)
        return np.empty((0, self.hidden_size), np.float32)


class EagleModel(_Eagle):
    """Its state is the input of the target's own head."""

    def __init__(self, weights: EagleWeights, plan: ModelPlan) -> None:
        super().__init__(weights, plan)
        target = weights.file.target
        self._final_norm = _floats(target.read("model.norm.weight", self.hidden_size)), target.config.rms_norm_eps

    def fuse(self, taps: Rows) -> Rows:
        return _normed(taps, *self._final_norm)

    def _inputs(self, embeddings: Rows, states: Rows) -> Rows:
        return self._fc(np.hstack((embeddings, states)))


class Eagle3Model(_Eagle):
    def __init__(self, weights: EagleWeights, plan: ModelPlan) -> None:
        super().__init__(weights, plan)
        self._token_gains = _floats(weights.gains("input_layernorm"))
        norms_first = "norm_before_residual" in weights.file.switches
        self._state_gains = _floats(weights.gains("hidden_norm")) if norms_first else None
        self._tap_gains = [_floats(gains) for gains in (weights.whole_gains, weights.anchor_gains) if gains is not None]

    def fuse(self, taps: Rows) -> Rows:
        for gains in self._tap_gains:  # over a whole row, or over each anchor's part
            taps = _normed(taps.reshape(-1, *gains.shape), gains, self._epsilon).reshape(taps.shape)
        return self._fc(taps)

    def _inputs(self, embeddings: Rows, states: Rows) -> Rows:
        if self._state_gains is not None:
            states = _normed(states, self._state_gains, self._epsilon)
        return np.hstack((states, _normed(embeddings, self._token_gains, self._epsilon)))


def _normed(rows: Rows, gains: Rows, epsilon: float) -> Rows:
    return rms_norm(rows, epsilon) * gains


def _floats(tensor: Tensor) -> Rows:
    return tensor.float().numpy().copy()


class EagleHead(DraftHead):
    description = "an EAGLE head"
    version: ClassVar[EagleVersion] = 1

    def __init__(self, files: HeadFiles, target: Checkpoint) -> None:
        super().__init__(files, target)
        weights = self._weights()
        ours, theirs = (
            config.num_key_value_heads * head_dim(config) for config in (weights.file.config, target.config)
        )
        self.num_layers = math.ceil(weights.num_layers * ours / theirs)
        self.weight_bytes, self.flops_per_token = (
            weights.parameters * weights.fc.weight.itemsize,
            2.0 * weights.parameters,
        )

    @classmethod
    def matches(cls, files: HeadFiles, target: Checkpoint) -> bool:
        return eagle_version(files) == cls.version

    def load(self, plan: ModelPlan) -> Model:
        return (Eagle3Model if self.version == 3 else EagleModel)(self._weights(), plan)

    def _weights(self) -> EagleWeights:
        return EagleWeights(EagleConfig(self.files, self.target, self.version))


class Eagle3Head(EagleHead):
    description = "an EAGLE-3 head"
    version = 3
