"""Single matrix products on a back end, for small networks whose other operations run in numpy.

Llama layers and a final norm that read a target's states: Hydra's prefix layer, and Kangaroo's adapter.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.platform.backends.loader import ModelPlan, load_program, weight_format
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.core.segments import OutputSpec, Readout, Segment
from outrider.platform.models.draft.head import HeadReader, LinearWeights
from outrider.platform.models.ops import (
    Attention,
    Buffer,
    Linear,
    Op,
    Program,
    RMSNorm,
    RopeAndCache,
    SelectRows,
    SiluAndMul,
)

Floats = NDArray[np.float32]


class LinearLayer:
    """A matrix that is held and multiplied as any weight is. Beside a model of transformers, that is in torch."""

    def __init__(
        self, linear: LinearWeights, owner: Checkpoint, plan: ModelPlan, output: Buffer = Buffer.NORMED
    ) -> None:
        """If its `output` is LOGITS, tokens can be drawn from it on the device."""
        outputs, inputs = linear.weight.shape
        program = Program(
            layers=range(1),
            num_heads=1,
            num_kv_heads=1,
            head_dim=16,
            widths={**dict.fromkeys(Buffer, 1), Buffer.HIDDEN: inputs, output: outputs},
            rms_norm_eps=1.0,
            inv_freq=torch.ones(8),
            rope_scale=1.0,
            max_model_len=1,
            embedding=None,
            output=output,
            ops=iter([Linear(Buffer.HIDDEN, output, linear.weight.contiguous(), linear.bias)]),
        )
        self.model = load_program(program, replace(plan, num_kv_slots=1), weight_format(owner, plan))

    @classmethod
    def unquantized(cls, linear: LinearWeights, owner: Checkpoint, plan: ModelPlan) -> "LinearLayer":
        """For the target's states, in which a few channels dwarf the rest."""
        return cls(linear, owner, replace(plan, quantization=None))

    def __call__(self, rows: Floats) -> Floats:
        return self.on_device(rows).numpy(force=True)

    def on_device(self, rows: Floats) -> torch.Tensor:
        outputs = self.run(rows, OutputSpec(range(len(rows)), hidden_states=True)).hidden_states
        assert outputs is not None
        return outputs

    def run(self, rows: Floats, want: OutputSpec) -> Readout:
        unused = np.zeros(len(rows), np.int32)
        segment = Segment([0] * len(rows), unused, unused, unused[:0], want, input_hidden_states=torch.from_numpy(rows))
        return self.model.run([segment])[0]


class LinearLoader:
    """Loads them. Equal matrices are held once, as heads often share their largest."""

    def __init__(self, target: Checkpoint, plan: ModelPlan) -> None:
        self._target, self._plan = target, plan
        self._loaded: list[tuple[LinearWeights, Buffer, LinearLayer]] = []

    @property
    def weight_bytes(self) -> int:
        return sum(product.model.weight_bytes for *_, product in self._loaded)

    def load(self, linear: LinearWeights, output: Buffer = Buffer.NORMED) -> LinearLayer:
        for other, other_output, product in self._loaded:
            if output is other_output and all(map(_same, linear, other)):
                return product
        self._loaded.append((linear, output, product := LinearLayer(linear, self._target, self._plan, output)))
        return product


def rms_norm(rows: Floats, epsilon: float) -> Floats:
    return rows / np.sqrt(np.square(rows).mean(-1, keepdims=True) + np.float32(epsilon))


def _same(ours: torch.Tensor | None, theirs: torch.Tensor | None) -> bool:
    return ours is theirs if ours is None or theirs is None else ours.dtype == theirs.dtype and ours.equal(theirs)


@dataclass(frozen=True)
class AdapterSizes:
    num_layers: int
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    intermediate_size: int  # 0 if the layers have no MLP


class AdapterLayers:
    def __init__(self, reader: HeadReader, prefix: str, sizes: AdapterSizes) -> None:
        width, queries, keys = sizes.hidden_size, sizes.num_heads * sizes.head_dim, sizes.num_kv_heads * sizes.head_dim
        shapes = {
            "input_layernorm": (width,),
            "self_attn.q_proj": (queries, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
            "self_attn.o_proj": (width, queries),
        }
        if inner := sizes.intermediate_size:
            shapes |= {"post_attention_layernorm": (width,), "mlp.down_proj": (width, inner)}
            shapes |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (inner, width))
        self._sizes, self._gains = sizes, reader.take(f"{prefix}norm.weight", width)
        self._layers = [
            {name: reader.take(f"{prefix}layers.{layer}.{name}.weight", *shape) for name, shape in shapes.items()}
            for layer in range(sizes.num_layers)
        ]
        self.tensors = [self._gains, *(tensor for layer in self._layers for tensor in layer.values())]

    def program(self, like: Program, scorer: Tensor | None = None) -> Program:
        """It takes hidden rows. The rotary embedding, the window and the norms' epsilon are those of `like`."""
        sizes = self._sizes
        widths = {
            Buffer.HIDDEN: sizes.hidden_size,
            Buffer.NORMED: sizes.hidden_size,
            Buffer.QKV: (sizes.num_heads + 2 * sizes.num_kv_heads) * sizes.head_dim,
            Buffer.ATTENDED: sizes.num_heads * sizes.head_dim,
            Buffer.GATE_UP: 2 * sizes.intermediate_size,
            Buffer.ACTIVATED: sizes.intermediate_size,
            Buffer.LOGITS: 1 if scorer is None else len(scorer),
        }
        return replace(
            like,
            layers=range(sizes.num_layers),
            num_heads=sizes.num_heads,
            num_kv_heads=sizes.num_kv_heads,
            head_dim=sizes.head_dim,
            widths=widths,
            embedding=None,
            output=Buffer.NORMED,
            ops=self._ops(scorer),
        )

    def _ops(self, scorer: Tensor | None) -> Iterator[Op]:
        for index, layer in enumerate(self._layers):
            yield RMSNorm(Buffer.HIDDEN, Buffer.NORMED, layer["input_layernorm"])
            yield Linear(Buffer.NORMED, Buffer.QKV, torch.cat([layer[f"self_attn.{part}_proj"] for part in "qkv"]))
            yield RopeAndCache(Buffer.QKV, index)
            yield Attention(Buffer.QKV, Buffer.ATTENDED, index)
            if layer is self._layers[-1]:
                yield SelectRows((Buffer.HIDDEN, Buffer.ATTENDED))
            yield Linear(Buffer.ATTENDED, Buffer.HIDDEN, layer["self_attn.o_proj"].contiguous(), accumulate=True)
            if self._sizes.intermediate_size:
                yield RMSNorm(Buffer.HIDDEN, Buffer.NORMED, layer["post_attention_layernorm"])
                yield Linear(Buffer.NORMED, Buffer.GATE_UP, torch.cat((layer["mlp.gate_proj"], layer["mlp.up_proj"])))
                yield SiluAndMul(Buffer.GATE_UP, Buffer.ACTIVATED)
                yield Linear(Buffer.ACTIVATED, Buffer.HIDDEN, layer["mlp.down_proj"].contiguous(), accumulate=True)
        yield RMSNorm(Buffer.HIDDEN, Buffer.NORMED, self._gains)
        if scorer is not None:
            yield Linear(Buffer.NORMED, Buffer.LOGITS, scorer)
