"""Where checkpoints keep their multi-token-prediction layer. It has the same parts in all, under other names.

A target's own multi-token-prediction layer. Its block, its norm and the target's head run as a one-layer model.

The multi-token-prediction layer in the target's own checkpoint. In any other checkpoint, it is passed over.
"""

from collections.abc import Collection, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

from outrider.platform.backends.loader import ModelPlan, load_model, load_program, weight_format
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.checkpoints.weight_files import TensorHeaders
from outrider.platform.core.errors import InputError
from outrider.platform.core.segments import Readout, Segment
from outrider.platform.models.builder import decoder_program
from outrider.platform.models.draft.autoregressive import AutoregressiveHeadModel, Rows
from outrider.platform.models.draft.composite_checkpoint import CompositeCheckpoint
from outrider.platform.models.draft.head import CompositeHead, HeadFiles, LinearWeights
from outrider.platform.models.draft.layers import LinearLayer, rms_norm
from outrider.platform.models.registry import is_native

FAMILIES = (  # whose layer is a decoder layer of their own, between plain RMS norms
    *("llama", "mistral", "qwen2", "qwen3"),
    *("deepseek_v3", "glm4_moe", "glm4_moe_lite", "ernie4_5_moe", "mellum"),
)


@dataclass(frozen=True, kw_only=True)
class MtpLayout:
    """How the names of each part's tensors begin."""

    block: str
    token_norm: str
    state_norm: str
    join: str  # the projection of the two normed rows, side by side
    final_norm: str
    state_first: bool = False  # in that pair
    raw_state: bool = False  # whether it reads the target's state before the final norm


def _layouts(depth: int) -> list[MtpLayout]:
    last, mimo = f"model.layers.{depth}.", "model.mtp_layers.0."
    return [
        MtpLayout(  # DeepSeek-V3 and GLM
            block=last,
            token_norm=f"{last}enorm.",
            state_norm=f"{last}hnorm.",
            join=f"{last}eh_proj.",
            final_norm=f"{last}shared_head.norm.",
        ),
        MtpLayout(
            block=mimo,
            token_norm=f"{mimo}token_layernorm.",
            state_norm=f"{mimo}hidden_layernorm.",
            join=f"{mimo}input_proj.",
            final_norm=f"{mimo}final_layernorm.",
            state_first=True,
            raw_state=True,
        ),
        MtpLayout(  # ERNIE 4.5
            block="model.mtp_block.0.",
            token_norm="model.mtp_emb_norm.0.",
            state_norm="model.mtp_hidden_norm.0.",
            join="model.mtp_linear_proj.0.",
            final_norm="model.norm.",
        ),
        MtpLayout(  # Mellum
            block="mtp.layers.0.",
            token_norm="mtp.pre_fc_norm_embedding.",
            state_norm="mtp.pre_fc_norm_hidden.",
            join="mtp.fc.",
            final_norm="mtp.norm.",
        ),
    ]


def find_layout(target: Checkpoint) -> MtpLayout | None:
    """Of a sharded checkpoint it reads only the index."""
    if not _declared(target) or target.config.model_type not in FAMILIES:
        return None
    names: Collection[str] = target.stored_names()
    return next((layout for layout in _layouts(target.num_layers) if f"{layout.join}weight" in names), None)


def require_layout(target: Checkpoint) -> MtpLayout:
    if layout := find_layout(target):
        return layout
    if not _declared(target):
        fault = "declares no multi-token-prediction layer in its config.json"
    elif target.config.model_type not in FAMILIES:
        fault = f"is a {target.config.model_type}, and mtp is implemented only for mimo, {', '.join(FAMILIES)}"
    else:
        fault = "has no tensors of a multi-token-prediction layer in a known layout. A conversion often drops them"
    raise InputError(f"{target.name} {fault}. Use another method, such as auto.")


def layer_config(target: Checkpoint) -> Any:
    """Of a model of the target's family that has only this layer. Where some layers are dense, it has experts."""
    config = deepcopy(target.config)
    config.num_hidden_layers, config.first_k_dense_replace = 1, 0
    if kinds := getattr(config, "layer_types", None):
        config.layer_types = (getattr(config, "mtp_layer_types", None) or kinds)[:1]
    if getattr(config, "mlp_layer_types", None):
        config.mlp_layer_types = (getattr(config, "mtp_mlp_layer_types", None) or ["sparse"])[:1]
    return config


def _declared(target: Checkpoint) -> bool:
    text = target.config.get_text_config()
    return any(getattr(text, key, None) for key in ("num_nextn_predict_layers", "num_mtp_layers"))


_NORMS, _JOIN = ("token_norm.weight", "state_norm.weight"), "join.weight"


class MtpWeights(CompositeCheckpoint):
    def __init__(self, target: Checkpoint) -> None:
        self.layout = layout = require_layout(target)
        prefixes = {"model.layers.0.": layout.block, "model.norm.": layout.final_norm, "join.": layout.join}
        prefixes |= {"token_norm.": layout.token_norm, "state_norm.": layout.state_norm}
        super().__init__(target.name, layer_config(target), target, prefixes, self._headers)

    def check_all(self) -> None:
        """transformers checks a block of its own as it loads it."""
        width = self.config.hidden_size
        self.check(_JOIN, width, 2 * width)
        for key in _NORMS:
            self.check(key, width)
        if is_native(self.config):
            decoder_program(self)

    def _headers(self) -> TensorHeaders:
        copies = (f"{self.layout.block}embed_tokens.", f"{self.layout.block}shared_head.head.")  # of the target's
        return {key: header for key, header in self.target.tensors.items() if not key.startswith(copies)}


class MtpModel(AutoregressiveHeadModel):
    """The state that it feeds back is the input of the head, after the layer's own final norm."""

    def __init__(self, weights: MtpWeights, plan: ModelPlan) -> None:
        target, width = weights.target, weights.config.hidden_size
        if plan.backend == "transformers":
            body = load_model(weights, plan)
        else:
            body = load_program(replace(decoder_program(weights), embedding=None), plan, weight_format(weights, plan))
        super().__init__(body, [target.num_layers], width, target.vocab_size)
        self._layout, self._embedding, self._epsilon = weights.layout, weights.embedding(), weights.config.rms_norm_eps
        self._token_gains, self._state_gains = (weights.read(key, width).float().numpy() for key in _NORMS)
        self._final_gains = target.read("model.norm.weight", width).float().numpy()
        self._join = LinearLayer.unquantized(LinearWeights(weights.read(_JOIN, width, 2 * width)), weights, plan)
        self.weight_bytes += self._join.model.weight_bytes

    def fuse(self, taps: Rows) -> Rows:
        return taps if self._layout.raw_state else self._normed(taps, self._final_gains)

    def forward(self, segments: Sequence[Segment], states: Rows) -> list[tuple[Readout, Rows]]:
        embeddings = self._embedding[[token for segment in segments for token in segment.tokens]]
        pair = [self._normed(embeddings, self._token_gains), self._normed(states, self._state_gains)]
        rows = self._join.on_device(np.hstack(pair[::-1] if self._layout.state_first else pair))
        fed = [
            replace(
                segment,
                input_hidden_states=rows[end - len(segment) : end],
                output_spec=replace(segment.output_spec, hidden_states=True),
            )
            for segment, end in zip(segments, accumulate(map(len, segments)), strict=True)
        ]
        return [(readout, _hidden(readout)) for readout in self._run_body(fed)]

    def _normed(self, rows: Rows, gains: Rows) -> Rows:
        return rms_norm(rows, self._epsilon) * gains


def _hidden(readout: Readout) -> Rows:
    assert readout.hidden_states is not None
    return readout.hidden_states.numpy(force=True)


class MtpHead(CompositeHead):
    description = "a multi-token-prediction layer"
    is_model = True
    checkpoint: MtpWeights

    def __init__(self, files: HeadFiles, target: Checkpoint) -> None:
        super().__init__(files, MtpWeights(target))

    @classmethod
    def matches(cls, files: HeadFiles, target: Checkpoint) -> bool:
        return bool(files.config) and files.repository.folder == target.folder and find_layout(target) is not None

    def load(self, plan: ModelPlan) -> MtpModel:
        return MtpModel(self.checkpoint, plan)
