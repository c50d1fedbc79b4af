"""Shared by the searches that branch at single tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from outrider.pipelines.engine.request import Pause
from outrider.pipelines.search.path import Path
from outrider.pipelines.search.search import Search, Searching, wait
from outrider.platform.sampling.params import MAX_BIAS


@dataclass(frozen=True)
class TokenCandidate:
    """A token that could follow a path."""

    path: Path
    token: int
    logprob: float  # after biases, penalties and any grammar


def top_next_tokens(work: Search, paths: Sequence[Path], count: int) -> Searching[list[TokenCandidate]]:
    """Up to `count` next tokens for each unfinished path, best first. The method must set `return_token_stats`."""
    probes = yield from work.extend(paths, Pause(max_tokens=1, num_candidates=count), temperature=0)
    return [
        TokenCandidate(path, token, math.log(probability))
        for path, probe in zip(paths, probes, strict=True)
        for token, probability in probe.steps[-1].token_stats[0].candidates
        if probability > 0
    ]


def append_tokens(work: Search, candidates: Sequence[TokenCandidate]) -> Searching[list[Path]]:
    """Each candidate's path, extended by the candidate's token."""
    if work.params.logprobs is None:
        return [work.append(each.path, [each.token]) for each in candidates]
    # A request's log-probabilities are those before biases and penalties, so another pass must compute them.
    steps = [work.start_step(each.path, Pause(max_tokens=1), logit_bias={each.token: MAX_BIAS}) for each in candidates]
    return (yield from wait(steps))
