"""A verified tree as a rule sees it: what the target believes at each row, and what was offered there."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from outrider.pipelines.speculative.rng import ACCEPT, FloatArray, KeyedRNG
from outrider.pipelines.speculative.tree import TokenProbs, Tree
from outrider.platform.core.segments import Readout, SamplingMetadata


class Verified:
    def __init__(self, tree: Tree, readout: Readout, draws: Sequence[SamplingMetadata]) -> None:
        self.tree, self.readout, self.sampling = tree, readout, draws
        self.dice = KeyedRNG(draws[0].noise_key, ACCEPT)
        self._children = defaultdict[int, dict[int, int]](dict)
        for row, (parent, token) in enumerate(zip(tree.parents, tree.tokens, strict=True), 1):
            if self.target_token(parent) >= 0:  # or its logits were not finite, and the reply fails if it gets there
                self._children[parent].setdefault(token, row)

    def target_token(self, row: int) -> int:
        """The target's own token after the row."""
        return self.readout.tokens[row][0]

    def children(self, row: int) -> dict[int, int]:
        """Their rows by their tokens, in the order that they were drafted."""
        return self._children[row]

    def odds(self, row: int) -> TokenProbs:
        """What the row's token was drawn from. One that was simply chosen was certain."""
        return self.tree.proposal_probs.get(row) or {self.tree.tokens[row - 1]: 1.0}

    def sample_indices(self, row: int) -> list[int]:
        return self.tree.sample_indices.get(row) or [0]

    def target(self, row: int) -> FloatArray:
        """What plain decoding would draw from after the row."""
        return sampling_probs(self._logits(row), self.sampling[row])

    def untempered_probs(self, row: int) -> FloatArray:
        """The same after biases, penalties and grammar, but before temperature and filters."""
        return sampling_probs(self._logits(row), SamplingMetadata(1.0, adjustments=self.sampling[row].adjustments))

    def allows(self, row: int, token: int) -> bool:
        """Whether the request's bans and filters let the token follow the row. Greedy decoding has no filters."""
        return bool((self.target if self.sampling[row].temperature else self.untempered_probs)(row)[token])

    def descend(self, choose: Callable[[int], int]) -> tuple[list[int], int]:
        """Goes down while a child holds the token that is chosen at its parent's row. A leaf draws its own."""
        rows = [0]
        while children := self.children(rows[-1]):
            if (token := choose(rows[-1])) not in children:
                return rows, token
            rows.append(children[token])
        return rows, self.target_token(rows[-1])

    def _logits(self, row: int) -> FloatArray:
        assert self.readout.logits is not None, "the method must declare that its rule reads logits"
        return self.readout.logits[row].numpy(force=True)


def sampling_probs(logits: FloatArray, draw: SamplingMetadata) -> FloatArray:
    """Of a draw from these logits. A greedy one is certain."""
    import torch  # which listing the methods does not need

    from outrider.platform.backends.torch import sampler
    from outrider.platform.backends.torch.threads import one_torch_thread

    with one_torch_thread():
        own = draw if draw.temperature else SamplingMetadata(1.0, adjustments=draw.adjustments)
        chances = sampler.sampling_probs(torch.from_numpy(logits), own).double().numpy()
    if not draw.temperature:
        chances = np.eye(1, len(chances), int(chances.argmax()))[0]
    return chances / chances.sum()


def residual_probs(p: FloatArray, q: TokenProbs) -> FloatArray:
    """What `p` has beyond `q`."""
    residual, tokens = p.copy(), list(q)
    residual[tokens] = np.maximum(0, p[tokens] - list(q.values()))
    return residual
