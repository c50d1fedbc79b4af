"""A target's own multi-token-prediction layer. Its block, its norm and the target's head run as a one-layer model."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from outrider.platform.loading import ModelPlan, load_model, load_program, weight_type
from outrider.platform.models.checkpoint import Checkpoint
from outrider.platform.models.decoder import decoder_program, is_native
from outrider.platform.models.feedback import FeedbackModel, Rows
from outrider.platform.models.head_reader import Linear
from outrider.platform.models.mtp_layouts import layer_config, require_layout
from outrider.platform.models.products import Product, rms_norm
from outrider.platform.models.spliced import Spliced
from outrider.platform.models.weight_files import Headers
from outrider.platform.segments import Readout, Segment

_NORMS, _JOIN = ("token_norm.weight", "state_norm.weight"), "join.weight"


class MtpWeights(Spliced):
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

    def _headers(self) -> Headers:
        copies = (f"{self.layout.block}embed_tokens.", f"{self.layout.block}shared_head.head.")  # of the target's
        return {key: header for key, header in self.target.tensors.items() if not key.startswith(copies)}


class Mtp(FeedbackModel):
    """The state that it feeds back is the input of the head, after the layer's own final norm."""

    def __init__(self, weights: MtpWeights, plan: ModelPlan) -> None:
        target, width = weights.target, weights.config.hidden_size
        if plan.backend == "transformers":
            body = load_model(weights, plan)
        else:
            body = load_program(replace(decoder_program(weights), embedding=None), plan, weight_type(weights, plan))
        super().__init__(body, [target.layers], width, target.vocabulary)
        self._layout, self._embedding, self._epsilon = weights.layout, weights.embedding(), weights.config.rms_norm_eps
        self._token_gains, self._state_gains = (weights.read(key, width).float().numpy() for key in _NORMS)
        self._final_gains = target.read("model.norm.weight", width).float().numpy()
        self._join = Product.unquantised(Linear(weights.read(_JOIN, width, 2 * width)), weights, plan)
        self.weight_bytes += self._join.model.weight_bytes

    def fuse(self, taps: Rows) -> Rows:
        return taps if self._layout.raw_state else self._normed(taps, self._final_gains)

    def advance(self, segments: Sequence[Segment], states: Rows) -> list[tuple[Readout, Rows]]:
        embeddings = self._embedding[[token for segment in segments for token in segment.tokens]]
        pair = [self._normed(embeddings, self._token_gains), self._normed(states, self._state_gains)]
        rows = self._join.on_device(np.hstack(pair[::-1] if self._layout.state_first else pair))
        fed = [
            replace(segment, inputs=rows[end - len(segment) : end], want=replace(segment.want, hidden=True))
            for segment, end in zip(segments, accumulate(map(len, segments)), strict=True)
        ]
        return [(readout, _hidden(readout)) for readout in self._run_body(fed)]

    def _normed(self, rows: Rows, gains: Rows) -> Rows:
        return rms_norm(rows, self._epsilon) * gains


def _hidden(readout: Readout) -> Rows:
    assert readout.hidden is not None
    return readout.hidden.numpy(force=True)
