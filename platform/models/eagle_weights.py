"""An EAGLE head's tensors, as the operations of a native program."""

from collections.abc import Iterator

import torch
from torch import Tensor

from outrider.platform.models.decoder import (
    buffer_widths,
    check_shape,
    embedding_table,
    head_dim,
    head_name,
    rope,
)
from outrider.platform.models.eagle_file import EagleFile
from outrider.platform.models.ops import Attend, Buffer, Matmul, Narrow, Norm, Op, Program, RopeStore, Swiglu, Tap


class EagleWeights:
    """Making one checks every tensor, and copies none. The target's are read only by `embedding` and `program`."""

    def __init__(self, file: EagleFile) -> None:
        check_shape(file)
        self.file, reader, config, switches = file, file.reader, file.config, file.switches
        self.width = width = config.hidden_size
        self.layers: int = config.num_hidden_layers
        self._widths, tapped = buffer_widths(config), file.target.config.hidden_size
        if file.token_ids is not None:
            self._widths[Buffer.LOGITS] = len(file.token_ids)

        inputs = len(file.anchors) * tapped if file.version == 3 else 2 * tapped
        self.fc = reader.linear("fc", width, inputs)
        self.whole_gains = reader.take("input_norm.weight", inputs) if "norm_before_fc" in switches else None
        each = [reader.take(f"fc_norm.{i}.weight", tapped) for i in range(len(file.anchors)) if "fc_norm" in switches]
        self.anchor_gains = torch.stack(each) if each else None

        own_table = reader.optional if width == tapped else reader.take
        self._table = own_table("embed_tokens.weight", file.target.vocabulary, width)
        own_head = reader.optional if width == tapped and file.version == 1 and file.token_ids is None else reader.take
        self._head = own_head("lm_head.weight", self._widths[Buffer.LOGITS], width)
        for _ in self._ops(dry=True):
            pass
        reader.finish(unused="d2t|t2d|.*inv_freq")

    @property
    def parameters(self) -> int:
        """That a token is multiplied by."""
        apart = ("embed_tokens.weight", "lm_head.weight")
        own = [tensor for key, tensor in self.file.reader.tensors.items() if tensor.ndim == 2 and key not in apart]
        return sum(map(Tensor.numel, own)) + self._widths[Buffer.LOGITS] * self.width

    def gains(self, norm: str, layer: int = 0) -> Tensor:
        return self.file.reader.take(f"layers.{layer}.{norm}.weight", self.width)

    def embedding(self) -> Tensor:
        return embedding_table(self.file.target) if self._table is None else self._table

    def program(self) -> Program:
        """EAGLE-3's is fed a state and a normed embedding, and EAGLE's what `fc` makes of the two."""
        config, (frequencies, rope_scale) = self.file.config, rope(self.file.config)
        return Program(
            layers=range(self.layers),
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=head_dim(config),
            widths=self._widths,
            epsilon=config.rms_norm_eps,
            frequencies=frequencies,
            rope_scale=rope_scale,
            window=self.file.target.window,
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

        for layer in range(self.layers):
            attention, mlp = f"layers.{layer}.self_attn.", f"layers.{layer}.mlp."
            yield Tap(layer)
            if layer:
                yield Norm(self.gains("input_layernorm", layer))
                yield Matmul(Buffer.NORMED, Buffer.QKV, *joined(attention, self.width, **qkv))
            elif file.version == 1:
                yield Matmul(Buffer.HIDDEN, Buffer.QKV, *joined(attention, self.width, **qkv))
            else:
                yield from self._paired(*joined(attention, 2 * self.width, **qkv))
            head_norms = ("q_norm", "k_norm") if file.config.model_type == "qwen3" else ()
            yield RopeStore(layer, *(reader.take(f"{attention}{name}.weight", dim) for name in head_norms))
            yield Attend(layer, file.sliding_windows[layer])
            if layer == self.layers - 1:
                yield Narrow(unless_tapped=self.layers)
            yield Matmul(Buffer.ATTENDED, Buffer.HIDDEN, *joined(attention, qkv["q_proj"], o_proj=self.width), True)
            yield Norm(self.gains("post_attention_layernorm", layer))
            yield Matmul(Buffer.NORMED, Buffer.GATE_UP, *joined(mlp, self.width, gate_proj=inner, up_proj=inner))
            yield Swiglu()
            yield Matmul(Buffer.ACTIVATED, Buffer.HIDDEN, *joined(mlp, inner, down_proj=self.width), True)
        yield Tap(self.layers)
        yield Narrow()
        if file.version == 3:
            yield Norm(reader.take("norm.weight", self.width))
        if not dry:
            yield Matmul(Buffer.NORMED if file.version == 3 else Buffer.HIDDEN, Buffer.LOGITS, self._sorted_head())

    def _paired(self, weight: Tensor, bias: Tensor | None) -> Iterator[Op]:
        """The product over the embedding and the state side by side is the sum of one over each."""
        of_token, of_state = (half.contiguous() for half in weight.chunk(2, 1))
        _, gains = self.gains("input_layernorm"), self.gains("hidden_norm")
        yield Matmul(Buffer.NORMED, Buffer.QKV, of_token, bias)
        if "norm_before_residual" in self.file.switches:  # then the state comes normed
            yield Matmul(Buffer.HIDDEN, Buffer.QKV, of_state, accumulate=True)
        else:
            yield Norm(gains)
            yield Matmul(Buffer.NORMED, Buffer.QKV, of_state, accumulate=True)

    def _sorted_head(self) -> Tensor:
        """In the order of the target's ids."""
        target, ids = self.file.target, self.file.token_ids
        if self._head is None:
            return target.read(head_name(target), target.vocabulary, self.width)
        return self._head.contiguous() if ids is None else self._head[ids.argsort()]
