"""Speculative Jacobi decoding: the last pass's distributions are the draft, and rejection sampling accepts from it.

A position's guess depends only on the randomness of that position and those before it, and is put to the test once.
So it may be drawn again in every pass with the same random number.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from outrider.pipelines.registry.method import register
from outrider.pipelines.registry.speculative import (
    SpeculativeMethod,
)
from outrider.pipelines.speculative.acceptance.rejection import DRAFT_TOP_K, sample_draft_token
from outrider.pipelines.speculative.draft_sampling import REJECTION_SAMPLING
from outrider.pipelines.speculative.drafter import Drafter, DrafterContext, History, Needs, Sync
from outrider.pipelines.speculative.tree import TokenProbs, Tree
from outrider.platform.settings.schema import Checked, option


@dataclass(frozen=True)
class Options(Checked):
    window: int = option(5, "Guesses in a pass; the paper has 16 or more", low=1, high=256, search=(2, 16))


class SpeculativeJacobiDrafter(Drafter):
    def __init__(self, options: Options, resources: DrafterContext) -> None:
        super().__init__()
        self.needs, self._window = Needs(top_logprobs=DRAFT_TOP_K), options.window
        self._odds: dict[History, list[TokenProbs]] = {}

    def observe(self, history: History, sync: Sync) -> None:
        self._odds[history] = [_probabilities(row) for row in list(sync.top_logprobs.values())[len(sync.new_tokens) :]]

    def draft(self, histories: list[History]) -> list[Tree]:
        return [self._resample(history) for history in histories]

    def forget(self, history: History, finished: bool) -> None:
        self._odds.pop(history, None)

    def _resample(self, history: History) -> Tree:
        tokens, odds, sampler = list[int](), dict[int, TokenProbs](), history.sampler
        count = min(self._window, history.max_depth)
        for row, guesses in enumerate([*self._odds[history], *[TokenProbs()] * count][:count], 1):
            if not guesses:  # a position that has just entered the window repeats the one before
                tokens.append((tokens or history.tokens)[-1])
            elif sampler.grammar or not (draw := sampler.metadata(history.tokens, tokens)).temperature:
                tokens.append(next(iter(guesses)))  # a grammar drops guesses, which would bias a sampled one
            else:
                token, odds[row] = sample_draft_token(guesses, draw)
                tokens.append(token)
        return Tree(tokens, list(range(count)), proposal_probs=odds)


def _probabilities(logprobs: Mapping[int, float]) -> TokenProbs:
    return {token: chance for token, logprob in logprobs.items() if (chance := math.exp(logprob)) > 0}


register(
    SpeculativeMethod(
        name="sjd",
        summary="Jacobi iteration over a sliding window, accepted by rejection sampling.",
        paper="Teng et al., Accelerating Auto-regressive Text-to-Image Generation with Speculative Jacobi Decoding",
        deviations=(
            f"A guess is drawn from the last pass's {DRAFT_TOP_K} likeliest tokens, before biases and penalties, with the "
            "same random number in every pass. Under a grammar it is the likeliest. A new position repeats the token "
            "before it, since text has no row above."
        ),
        options=Options,
        drafter=SpeculativeJacobiDrafter,
        rule=REJECTION_SAMPLING,
    )
)
