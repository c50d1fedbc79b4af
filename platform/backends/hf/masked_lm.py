"""BERT and RoBERTa, as a `Model`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import AutoModelForMaskedLM

from outrider.platform.backends.hf.hooked_module import load_module
from outrider.platform.backends.torch.model import describe_torch_backend
from outrider.platform.backends.torch.sampler import sample_logits
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.core.model import Model
from outrider.platform.core.segments import Int32Array, Readout, Segment

_HEADS = {"bert": "cls", "roberta": "lm_head"}


class TransformersMaskedLM(Model):
    """A masked language model. It has no KV cache, so each segment must be a whole text."""

    def __init__(self, checkpoint: Checkpoint, device: str, dtype: torch.dtype, num_kv_slots: int) -> None:
        module = load_module(AutoModelForMaskedLM, checkpoint, dtype).to(device)
        self._encoder, self._head = module.base_model, getattr(module, _HEADS[checkpoint.config.model_type])
        self._device, self._first_position = device, checkpoint.position_offset
        self.vocab_size, self.max_model_len = checkpoint.vocab_size, checkpoint.max_model_len
        self.num_kv_slots = num_kv_slots
        self.weight_bytes, self.slot_bytes = sum(weight.nbytes for weight in module.parameters()), 0
        self.description = describe_torch_backend("transformers", device, dtype)

    @torch.no_grad()
    def run(self, segments: Sequence[Segment]) -> list[Readout]:
        self._refuse_attention(segments)
        return [self._run_alone(segment) for segment in segments]  # padding would let neighbours change the rounding

    def export_kv(self, slots: Int32Array) -> Tensor:
        return torch.empty(len(slots), 0)

    def import_kv(self, slots: Int32Array, entries: Tensor) -> None:
        pass

    def _run_alone(self, segment: Segment) -> Readout:
        spec = segment.output_spec
        is_whole_text = not len(segment.context) and segment.tail_mask.all()
        if not is_whole_text or segment.input_hidden_states is not None or spec.aux_hidden_layers:
            raise ValueError(
                "A masked language model takes whole texts of tokens, in which every row sees every other."
            )
        tokens, positions = (
            torch.tensor(values, dtype=torch.long, device=self._device)[None]
            for values in (segment.tokens, segment.positions)
        )
        # Left to itself, RoBERTa would give no position to a pad token in the text.
        states = self._encoder(tokens, position_ids=positions + self._first_position).last_hidden_state
        outputs = states[0, list(spec.rows)]
        readout = sample_logits(self._head(outputs), spec)
        readout.hidden_states = outputs.float() if spec.hidden_states else None
        return readout
