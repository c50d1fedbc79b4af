"""Heads that guess from one final state of the target. Head i guesses the token after a drafted path of i tokens.

Their products run on the back end and all else in numpy, which wakes no threads to compete with the kernels'.

What Medusa, Hydra and the MLP speculator share: guesses from the target's state that drew the last token.
"""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from outrider.platform.backends.loader import ModelPlan
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.core.model import Model
from outrider.platform.core.segments import Int32Array, OutputSpec, Readout, Segment
from outrider.platform.models.draft.head import DraftHead, LinearWeights
from outrider.platform.models.draft.layers import Floats, LinearLoader, rms_norm
from outrider.platform.models.draft.reduced_vocab import ReducedVocab
from outrider.platform.models.ops import Buffer


class MultiHeadModel(Model):
    reads_tokens = True  # whether a head reads the tokens of its path
    recurrent = False  # whether it starts from the row of the head before, in place of the target's state
    prefix: Model | None = None  # layers that the target's states go through first

    def __init__(
        self,
        target: Checkpoint,
        plan: ModelPlan,
        products: LinearLoader,
        scorers: Sequence[LinearWeights],
        token_ids: Sequence[int] | None = None,
    ) -> None:
        """Each head has a scorer, with an output for every token or for each of `token_ids`. They are loaded last."""
        self._scorers = [products.load(scorer, Buffer.LOGITS) for scorer in scorers]
        self._reduced = ReducedVocab(token_ids, target.vocab_size) if token_ids else None
        self._gains = target.read("model.norm.weight", target.config.hidden_size).float().numpy()
        self._epsilon = target.config.rms_norm_eps
        self.aux_layer, self.num_heads = target.num_layers, len(scorers)
        self.shared_lm_head = [
            self._scorers.index(scorer) for scorer in self._scorers
        ]  # the first head with each one's scorer

        self.vocab_size, self.max_model_len, self.num_kv_slots = (
            target.vocab_size,
            target.max_model_len,
            plan.num_kv_slots,
        )
        self.weight_bytes = products.weight_bytes + (self.prefix.weight_bytes if self.prefix else 0)
        self.slot_bytes = self.prefix.slot_bytes if self.prefix else 0
        self.description = self._scorers[0].model.description

    def final_states(self, outputs: Floats) -> Floats:
        """What the target's own head reads, from the outputs of its last layer."""
        return rms_norm(outputs, self._epsilon) * self._gains

    @abstractmethod
    def step(self, head: int, states: Floats, paths: Int32Array) -> Floats:
        """The rows that the head scores. A path is the token that its state drew, and then `head` drafted ones."""

    def score(self, head: int, rows: Floats, want: OutputSpec) -> Readout:
        if not self._reduced:
            return self._scorers[head].run(rows, want)
        return self._reduced.expand_output(want, self._scorers[head].run(rows, self._reduced.reduce_spec(want)))

    def run(self, segments: Sequence[Segment]) -> list[Readout]:
        """The first head's draws from a blank state, which cost what any step does."""
        paths = np.array([[s.tokens[row]] for s in segments for row in s.output_spec.rows], np.int32)
        rows = self.step(0, np.ones((len(paths), len(self._gains)), np.float32), paths)
        draws = [draw for segment in segments for draw in segment.output_spec.sampling]
        whole = self.score(0, rows, replace(segments[0].output_spec, rows=range(len(rows)), sampling=draws))
        ends = accumulate((len(segment.output_spec.sampling) for segment in segments), initial=0)
        return [Readout(whole.tokens[a:b], whole.confidences[a:b]) for a, b in pairwise(ends)]

    def export_kv(self, slots: Int32Array) -> Tensor:
        return self.prefix.export_kv(slots) if self.prefix else torch.empty(len(slots), 0)

    def import_kv(self, slots: Int32Array, entries: Tensor) -> None:
        if self.prefix:
            self.prefix.import_kv(slots, entries)


class MultiHead(DraftHead):
    def _weigh(self, held: Iterable[torch.Tensor], first_step: Iterable[torch.Tensor]) -> None:
        self.weight_bytes = sum({tensor.data_ptr(): tensor.nbytes for tensor in held}.values())
        self.flops_per_token = 2.0 * sum(matrix.numel() for matrix in first_step)
