"""Greedy multi-path block verification: the best of several independent chains is verified as a block.

Chains are ranked as words are, with p/q for the alphabet. The best of k follows a known distribution, which stands in
for the drafter's: if F is the share of chains that rank below a point, F^k is the share of winners that do.
"""

from collections.abc import Sequence

import numpy as np

from outrider.pipelines.registry.method import register
from outrider.pipelines.registry.requirements import (
    DRAFT_MODEL_OR_HEAD,
    Requirements,
)
from outrider.pipelines.registry.speculative import (
    SpeculativeMethod,
)
from outrider.pipelines.speculative.acceptance.block import verify_block
from outrider.pipelines.speculative.acceptance.rejection import normalised
from outrider.pipelines.speculative.acceptance.rule import AcceptanceRule
from outrider.pipelines.speculative.acceptance.verified import Verified
from outrider.pipelines.speculative.draft_sampling import (
    TOP_K_DEVIATION,
)
from outrider.pipelines.speculative.drafter import Needs
from outrider.pipelines.speculative.drafters.multi_path import MultiPathDrafter, MultiPathOptions
from outrider.pipelines.speculative.rng import FloatArray
from outrider.pipelines.speculative.tree import TokenProbs, Tree
from outrider.platform.core.segments import Readout, SamplingMetadata


def greedy_block_verification(tree: Tree, readout: Readout, draws: Sequence[SamplingMetadata]) -> tuple[list[int], int]:
    verified = Verified(tree, readout, draws)
    paths = sum(len(verified.sample_indices(child)) for child in verified.children(0).values())
    below = 0.0  # of the chains that do not outrank the winner's prefix, the share that do not begin with it

    def best_child(children: dict[int, int], p: FloatArray) -> tuple[int, TokenProbs]:
        nonlocal below
        q = verified.odds(next(iter(children.values())))
        tokens = sorted(q, key=lambda token: p[token] / q[token])
        chances = np.array([q[token] for token in tokens])
        edges = below + (1 - below) * np.concatenate(([0], chances.cumsum()))
        low, high = edges[:-1], edges[1:]
        # This is high^k - low^k, with the difference divided out so that nothing cancels.
        skewed = chances * sum(high**power * low ** (paths - 1 - power) for power in range(paths))
        best = max(map(tokens.index, children))
        below = low[best] / high[best]
        return tokens[best], normalised(dict(zip(tokens, skewed.tolist(), strict=True)))

    return verify_block(verified, best_child)


register(
    SpeculativeMethod(
        name="gbv",
        summary="A small model samples independent chains, and the target's favourite is verified as a block.",
        paper="Thomas and Pal, Greedy Multi-Path Block Verification for Faster Decoding in Speculative Sampling",
        deviations=f"Tokens are ranked by p/q, which the authors' code caps at 1. {TOP_K_DEVIATION}",
        options=MultiPathOptions,
        drafter=MultiPathDrafter,
        rule=AcceptanceRule(greedy_block_verification, "same-distribution", Needs(logits=True)),
        requires=Requirements(DRAFT_MODEL_OR_HEAD),
    )
)
