"""Speculative Jacobi decoding: rejection sampling judges a draft that is sampled from the last pass's outputs.

A position's draft token depends only on the random numbers of that position and of earlier ones, and it is judged only
once. So it may be sampled again in every forward pass with the same random number.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.acceptance.rejection import REJECTION_SAMPLING
from outrider.pipelines.speculative.draft_sampling import DRAFT_TOP_K, sample_draft_token
from outrider.pipelines.speculative.drafter import DrafterContext, History, ModelFreeDrafter, Needs, Sync
from outrider.pipelines.speculative.tree import TokenProbs, Tree
from outrider.platform.settings.schema import Checked, option


@dataclass(frozen=True)
class Options(Checked):
    """The options of `sjd`."""

    window: int = option(5, "The draft length. The paper uses 16 or more", low=1, high=256, search=(2, 16))


class SpeculativeJacobiDrafter(ModelFreeDrafter):
    """Samples a chain from the target's top-k at the rejected rows of the last forward pass."""

    def __init__(self, options: Options, context: DrafterContext) -> None:
        super().__init__()
        self.needs, self._window = Needs(top_logprobs=DRAFT_TOP_K), options.window
        self._target_probs: dict[History, list[TokenProbs]] = self.per_request()

    def observe(self, history: History, sync: Sync) -> None:
        rejected_rows = list(sync.top_logprobs.values())[len(sync.new_tokens) :]
        self._target_probs[history] = list(map(_probabilities, rejected_rows))

    def draft_one(self, history: History) -> Tree:
        tokens, proposal_probs, sampler = list[int](), dict[int, TokenProbs](), history.sampler
        count = min(self._window, history.max_depth)
        for row, probs in enumerate([*self._target_probs[history], *[TokenProbs()] * count][:count], 1):
            if not probs:  # a position that has just entered the window repeats the one before
                tokens.append((tokens or history.tokens)[-1])
            elif sampler.grammar or not (sampling := sampler.metadata(history.tokens, tokens)).temperature:
                tokens.append(next(iter(probs)))  # a grammar may drop the token, which would bias a sample
            else:
                token, proposal_probs[row] = sample_draft_token(probs, sampling)
                tokens.append(token)
        return Tree(tokens, list(range(count)), proposal_probs=proposal_probs)


def _probabilities(logprobs: Mapping[int, float]) -> TokenProbs:
    return {token: prob for token, logprob in logprobs.items() if (prob := math.exp(logprob)) > 0}


register_speculative(
    name="sjd",
    summary="Jacobi iteration over a sliding window, whose tokens are accepted by rejection sampling.",
    paper="Teng et al., Accelerating Auto-regressive Text-to-Image Generation with Speculative Jacobi Decoding",
    deviations=f"A draft token is sampled from the last pass's {DRAFT_TOP_K} likeliest tokens, before biases and "
    "penalties, with the same random number in every pass. Under a grammar it is the likeliest token. A new position "
    "repeats the token before it, since text, unlike an image, has no row above.",
    options=Options,
    drafter=SpeculativeJacobiDrafter,
    rule=REJECTION_SAMPLING,
)
