"""Any other causal model of transformers, behind the same call. It copies a segment's context on every pass."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache

from outrider.platform.backends.readout import read_out
from outrider.platform.backends.reference import describe
from outrider.platform.errors import InputError, first_line
from outrider.platform.model import Model
from outrider.platform.models.checkpoint import Checkpoint
from outrider.platform.segments import Ids, Readout, Segment, Want, tree_mask


class AdaptedModel(Model):
    def __init__(self, checkpoint: Checkpoint, device: str, dtype: torch.dtype, capacity: int) -> None:
        self._device, self._dtype = device, dtype
        self.vocabulary, self.window, self.capacity = checkpoint.vocabulary, checkpoint.window, capacity
        self._module = _load(checkpoint, dtype).to(device)
        try:
            _, parts = self._forward([0], [], [])
        except Exception as error:  # whatever an architecture raises when it is given a plain key-value cache
            raise InputError(f"{checkpoint.name} cannot be run with a key-value cache: {first_line(error)}") from None
        if self._looks_ahead():
            raise InputError(
                f"{checkpoint.name} attends to later tokens, as encoders do. Give a causal language model."
            )
        self._cache = [part.new_empty(capacity, *part.shape[1:]) for part in parts]  # keys and values, layer by layer
        self.weight_bytes = sum(parameter.nbytes for parameter in self._module.parameters())
        self.slot_bytes = sum(part.nbytes for part in parts)
        self.description = describe("transformers", device, dtype)
        self._takes_masks = not _has_local_attention(checkpoint.config) and self._obeys_masks()

    def run(self, segments: Sequence[Segment]) -> list[Readout]:
        readouts = []
        for segment in segments:
            want = segment.want
            if segment.inputs is not None or want.hidden:
                raise ValueError("Only natively supported architectures exchange hidden states.")
            direct = segment.sees is None or self._takes_masks
            logits, *taps = self._run_whole(segment) if direct else self._run_paths(segment)
            readouts.append(readout := read_out(logits[list(want.rows)], want))
            readout.taps = dict(zip(want.taps, taps, strict=True))
        return readouts

    def export(self, slots: Ids) -> Tensor:
        return torch.cat([part[slots].flatten(1) for part in self._cache], 1)

    def load(self, slots: Ids, entries: Tensor) -> None:
        for part, values in zip(self._cache, entries.split([part[0].numel() for part in self._cache], 1), strict=True):
            part[slots] = values.unflatten(1, part.shape[1:]).to(part)

    def _run_whole(self, segment: Segment) -> list[Tensor]:
        """Every row's logits, then the taps."""
        arguments = {}
        if segment.sees is not None:
            hidden = torch.as_tensor(~segment.visible(), device=self._device)
            arguments["attention_mask"] = hidden.to(self._dtype)[None, None] * torch.finfo(self._dtype).min
            arguments["position_ids"] = torch.as_tensor(segment.positions, device=self._device).long()[None]
        past = [part[segment.context] for part in self._cache] if len(segment.context) else []
        outputs, parts = self._forward(segment.tokens, past, segment.want.taps, **arguments)
        for stored, part in zip(self._cache, parts, strict=True):
            stored[segment.slots] = part[-len(segment) :]
        return outputs

    def _run_paths(self, segment: Segment) -> list[Tensor]:
        """Runs a tree as causal chains, for a model that builds its own mask: a window, or ALiBi."""
        visible, before = segment.visible(), len(segment.context)
        if np.triu(visible[:, before:], 1).any():
            raise ValueError("This architecture cannot attend to later tokens.")
        chains, first = [], 0
        for row in range(1, len(segment) + 1):
            grown = visible[row - 1] | (np.arange(visible.shape[1]) == before + row)
            if row == len(segment) or not np.array_equal(visible[row], grown):
                context = segment.keys[visible[first]][:-1]
                rows = slice(first, row)
                chain = Segment(segment.tokens[rows], (), segment.slots[rows], context, Want(taps=segment.want.taps))
                chains.append(self._run_whole(chain))
                first = row
        return [torch.cat(pieces) for pieces in zip(*chains, strict=True)]

    @torch.no_grad()
    def _forward(
        self, tokens: Sequence[int], past: list[Tensor], taps: Sequence[int], **arguments: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The logits and taps, and then the keys and values of `past` and `tokens`, as [token, head, channel]."""
        cache = DynamicCache()  # with no config it keeps every token, even for layers with a window
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys.transpose(0, 1)[None], values.transpose(0, 1)[None], layer)
        ids = torch.as_tensor(tokens, device=self._device).long()[None]
        output = self._module(ids, cache=cache, use_cache=True, output_hidden_states=bool(taps), **arguments)
        if not cache.layers:
            raise ValueError("it keeps no keys and values")
        parts = [part[0].transpose(0, 1) for layer in cache.layers for part in (layer.keys, layer.values)]
        return [output.logits[0], *(output.hidden_states[layer][0] for layer in taps)], parts

    def _looks_ahead(self) -> bool:
        """Whether a row's logits depend on the token after it. An encoder can be saved under a causal head."""
        first, second = (self._forward([2, token], [], [])[0][0][0] for token in (3, 4))
        return bool((first - second).abs().max() > 0.1 * first.abs().max())  # far beyond any rounding

    def _obeys_masks(self) -> bool:
        """Whether a small tree under our mask and positions gives what its chains give."""
        slots = np.arange(4, dtype=np.int32)
        tree = Segment([1, 2, 3, 4], [0, 1, 1, 2], slots, slots[:0], sees=tree_mask([-1, 0, 0, 2]))
        try:
            whole, paths = self._run_whole(tree)[0].float(), self._run_paths(tree)[0].float()
        except (RuntimeError, TypeError, ValueError, IndexError):
            return False
        return bool((whole - paths).abs().max() <= paths.abs().max() * max(1e-4, 4 * torch.finfo(self._dtype).eps))


def _load(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    try:
        module, report = AutoModelForCausalLM.from_pretrained(
            checkpoint.folder,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,  # so that the report names them
            output_loading_info=True,
        )
    except Exception as error:  # each architecture has its own ways to reject a config
        raise InputError(f"transformers cannot load {checkpoint.name}: {first_line(error)}") from None
    if report["missing_keys"]:
        raise checkpoint.misfit(min(report["missing_keys"]))
    if report["mismatched_keys"]:
        key, found, shape = min(report["mismatched_keys"])
        raise checkpoint.misfit(key, (tuple(found), tuple(shape)))
    return module.eval()


def _has_local_attention(config: Any) -> bool:
    text = config.get_text_config()
    return any(getattr(text, name, None) for name in ("sliding_window", "attention_chunk_size", "window_size"))
