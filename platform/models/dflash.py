"""DFlash: a few Qwen3 layers that fill a block of masks in one pass.

The committed text never goes through them. Its keys and values, in every layer, are made from one projection of the
target's states. So there are three programs: that projection, the writer of those entries, and the layers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from outrider.platform.backends.threads import one_torch_thread
from outrider.platform.errors import InputError
from outrider.platform.loading import ModelPlan, load_program, weight_type
from outrider.platform.models.checkpoint import Checkpoint
from outrider.platform.models.decoder import decoder_program
from outrider.platform.models.dflash_config import read_config
from outrider.platform.models.head_files import HeadFiles
from outrider.platform.models.head_reader import Linear, token_ids
from outrider.platform.models.inventory import tensor_names
from outrider.platform.models.ops import Buffer, Matmul, Norm, Op, Program, RopeStore
from outrider.platform.models.products import Product
from outrider.platform.models.spliced import HEAD, TABLE, Spliced
from outrider.platform.models.weight_files import Headers
from outrider.platform.models.weights import Axis, Weights
from outrider.platform.models.wrapper import Wrapper
from outrider.platform.segments import Ids, Readout, Segment, Want

CHUNK = 256  # rows of context that are written at a time
_FC, _NORM, _OFFSETS = "fc.weight", "hidden_norm.weight", "d2t"
_MASK_FILE = "mask_embedding.pt"


class DFlashWeights(Spliced):
    def __init__(self, files: HeadFiles, target: Checkpoint) -> None:
        self.settings = settings = read_config(files.name, files.config, target)
        if files.repository.has(_MASK_FILE):
            raise InputError(f"{files.name} has a {_MASK_FILE}, which is not implemented. Use a plain DFlash drafter.")
        self._repository, (fc, norm) = files.repository, settings.encoder
        prefixes = {"model.layers.": "layers.", "model.norm.": "norm.", "fc.": fc, "hidden_norm.": norm}
        prefixes |= {TABLE: "embed_tokens.", HEAD: HEAD, _OFFSETS: _OFFSETS}
        super().__init__(files.name, settings.layers, target, prefixes, self._headers)
        self.window = min(target.window, settings.layers.max_position_embeddings)

    def check_all(self) -> None:
        width = self.config.hidden_size
        self.check(_FC, width, len(self.settings.anchors) * width)
        self.check(_NORM, width)
        self.check(f"{TABLE}weight", self.target.vocabulary, width)
        self.reduced()
        decoder_program(self)  # which checks every tensor that it will read

    def reduced(self) -> list[int] | None:
        """The target's id for each logit, or None if they are the same."""
        whole = self.target.vocabulary
        if self.vocabulary == whole:
            return None
        ids = token_ids(self.raw(_OFFSETS), self.vocabulary, whole, offsets=True)
        if ids is None or (ids.diff() < 0).any():
            raise self._tensor_error(_OFFSETS, f"does not give {self.vocabulary:,} ascending ids of the target")
        return ids.tolist()

    def _headers(self) -> Headers:
        """Its own code never runs, so a spare tensor may be the only sign of a variant."""
        stored = self._repository.headers()
        stock = [*tensor_names(self.config), _FC, _NORM, _OFFSETS, f"{TABLE}weight"]
        spare = stored.keys() - set(map(self._stored_name, stock)) - {"t2d"}
        if unused := [key for key in spare if not key.startswith("verifier_")]:  # copies that only training reads
            raise InputError(f"Tensor {min(unused)} of {self.name} is not implemented. Use a plain DFlash drafter.")
        return stored


class DFlash(Wrapper):
    """It speaks the target's token ids. A segment is a block, whose context has been `write`n."""

    def __init__(self, weights: DFlashWeights, plan: ModelPlan) -> None:
        held_as, width = weight_type(weights, plan), weights.config.hidden_size
        program = replace(decoder_program(weights), embedding=None)
        super().__init__(load_program(program, plan, held_as), weights.target.vocabulary, weights.reduced())
        self._writer = load_program(_writer(weights, program), replace(plan, capacity=CHUNK), held_as)
        matrix = weights.read(_FC, width, len(weights.settings.anchors) * width)
        self._projection, self._embedding = Product.unquantised(Linear(matrix), weights, plan), weights.embedding()
        self.weight_bytes += self._writer.weight_bytes + self._projection.model.weight_bytes

    def write(self, states: NDArray[np.float32], positions: Ids, slots: Ids) -> None:
        """Stores the entries of committed tokens, of any sequences. A row of `states` has the anchors side by side."""
        for start in range(0, len(slots), CHUNK):
            own = slice(start, start + CHUNK)
            rows = self._projection.on_device(states[own])
            spare = np.arange(len(rows), dtype=np.int32)
            self._writer.run([Segment((), positions[own], spare, spare[:0], Want(range(len(rows))), inputs=rows)])
            with one_torch_thread():
                self._body.load(slots[own], self._writer.export(spare))

    def run(self, segments: Sequence[Segment]) -> list[Readout]:
        return self._run_body([replace(s, inputs=torch.from_numpy(self._embedding[s.tokens])) for s in segments])


def _writer(checkpoint: Spliced, body: Program) -> Program:
    """Only each layer's keys and values. The kernels need queries, so the keys stand in for those."""
    weights, hidden, size = Weights(checkpoint, dry=False), checkpoint.config.hidden_size, body.kv_heads * body.head_dim

    def ops() -> Iterator[Op]:
        yield Norm(weights.vector(_NORM, hidden))
        for layer in body.layers:
            prefix = f"model.layers.{layer}.self_attn."
            parts = {prefix + name: Axis(size, range(size)) for name in ("k_proj", "v_proj")}
            both = weights.product(Buffer.NORMED, Buffer.QKV, parts, Axis(hidden, range(hidden)))
            bias = None if both.bias is None else torch.cat((both.bias[:size], both.bias))
            yield Matmul(Buffer.NORMED, Buffer.QKV, torch.cat((both.weight[:size], both.weight)), bias)
            yield RopeStore(layer, *[weights.vector(f"{prefix}k_norm.weight", body.head_dim)] * 2)

    widths = dict.fromkeys(Buffer, 1) | {Buffer.HIDDEN: hidden, Buffer.NORMED: hidden, Buffer.QKV: 3 * size}
    return replace(body, heads=body.kv_heads, widths=widths, ops=ops())
