"""Kangaroo's adapter as its authors save it: attention with no MLP, between an early layer and the target's head."""

import logging
from dataclasses import dataclass, replace

import torch

from outrider.pipelines.heads.head import Head
from outrider.pipelines.speculative.draft_model import DraftModel
from outrider.pipelines.speculative.drafter import Resources
from outrider.pipelines.speculative.guesser import Guesser
from outrider.platform.loading import ModelPlan, load_program, weight_type
from outrider.platform.models.checkpoint import Checkpoint
from outrider.platform.models.decoder import buffer_widths, check_native, decoder_program, head_name
from outrider.platform.models.early_exit import EarlyExit
from outrider.platform.models.head_files import HeadFiles
from outrider.platform.models.head_reader import HeadReader
from outrider.platform.models.ops import Buffer
from outrider.platform.models.repository import WEIGHT_FILES
from outrider.platform.models.side_layers import SideLayers, Sizes
from outrider.platform.schema import Checked, option

log = logging.getLogger(__name__)

ROPE_BASE = 10000.0  # the authors' adapter has it whatever its config says


@dataclass(frozen=True)
class _Settings(Checked):
    exit_layer: int = option(2, "How many of the target's layers come before the adapter", low=1)
    num_hidden_layers: int = option(1, "Of the adapter", low=1)
    num_attention_heads: int = option(32, "They share the target's width", low=1)
    num_key_value_heads: int | None = option(None, "As many, by default", low=1)
    rms_norm_eps: float = option(1e-6, "Of its norms", low=0)


class KangarooHead(Head):
    kind = "a Kangaroo adapter"

    def __init__(self, files: HeadFiles, target: Checkpoint) -> None:
        super().__init__(files, target)
        check_native(target, "kangaroo")
        settings, adapter = self._adapter()
        widths = buffer_widths(target.config)
        layer = sum(widths[name] for name in (Buffer.QKV, Buffer.ATTENDED, Buffer.GATE_UP, Buffer.ACTIVATED))
        borrowed = widths[Buffer.HIDDEN] * (settings.exit_layer * layer + target.vocabulary)
        self.layers = settings.exit_layer + settings.num_hidden_layers
        self.weight_bytes = 2 * borrowed + sum(tensor.nbytes for tensor in adapter.tensors)
        self.flops_per_token = 2.0 * (borrowed + sum(tensor.numel() for tensor in adapter.tensors))

    @classmethod
    def recognises(cls, files: HeadFiles, target: Checkpoint) -> bool:
        """The authors' config is that of any Llama of one layer, so the tensors must tell."""
        if (files.config.get("model_type"), files.config.get("num_hidden_layers")) != ("llama", 1):
            return False
        names = files.tensors(*WEIGHT_FILES)
        return "layers.0.self_attn.q_proj.weight" in names and not any(".mlp." in name for name in names)

    def load(self, plan: ModelPlan) -> EarlyExit:
        (settings, adapter), target, held_as = self._adapter(), self.target, weight_type(self.target, plan)
        if "exit_layer" not in self.files.config:
            log.warning("config.json of %s has no exit_layer, so 2 is used. Add it if it was another.", self.name)
        shallow, width = decoder_program(target, range(settings.exit_layer)), target.config.hidden_size
        dim = width // settings.num_attention_heads
        frequencies = ROPE_BASE ** -(torch.arange(0, dim, 2, dtype=torch.float32) / dim)
        like = replace(shallow, frequencies=frequencies, rope_scale=1.0, epsilon=settings.rms_norm_eps)
        rest = adapter.program(like, target.read(head_name(target), target.vocabulary, width))
        return EarlyExit(load_program(shallow, plan, held_as), load_program(rest, plan, held_as))

    def guesser(self, resources: Resources) -> Guesser:
        assert resources.model
        return DraftModel(resources.model, resources.vocabulary)

    def _adapter(self) -> tuple[_Settings, SideLayers]:
        reader = HeadReader(self.files, self.target, "kangaroo", self.files.tensors())
        settings, width = reader.settings(_Settings), self.target.config.hidden_size
        heads, kv_heads = settings.num_attention_heads, settings.num_key_value_heads or settings.num_attention_heads
        if settings.exit_layer >= self.target.layers:
            raise reader.misfit(f"exit_layer is {settings.exit_layer}, and there are {self.target.layers} layers")
        if width % (2 * heads) or heads % kv_heads:
            raise reader.misfit(f"{heads} heads and {kv_heads} key-value heads do not suit a width of {width}")
        adapter = SideLayers(reader, "", Sizes(settings.num_hidden_layers, width, heads, kv_heads, width // heads, 0))
        reader.finish(r".*\.rotary_emb\.inv_freq")
        return settings, adapter
