"""A search that branches at single tokens: each path's likeliest next ones, and the paths that they make."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from outrider.pipelines.engine.request import Pause
from outrider.pipelines.search.path import Path
from outrider.pipelines.search.search import Search, Searching, wait
from outrider.platform.sampling.params import MAX_BIAS


@dataclass(frozen=True)
class TokenCandidate:
    path: Path
    token: int
    logprob: float  # after biases, penalties and any grammar


def top_next_tokens(work: Search, paths: Sequence[Path], count: int) -> Searching[list[TokenCandidate]]:
    """Up to `count` for each unfinished path, best first, from one pass. The method must declare that it weighs."""
    probes = yield from work.extend(paths, Pause(max_tokens=1, num_candidates=count), temperature=0)
    return [
        TokenCandidate(path, token, math.log(probability))
        for path, probe in zip(paths, probes, strict=True)
        for token, probability in probe.steps[-1].token_stats[0].candidates
        if probability > 0
    ]


def append_tokens(work: Search, forks: Sequence[TokenCandidate]) -> Searching[list[Path]]:
    if work.params.logprobs is None:
        return [work.append(fork.path, [fork.token]) for fork in forks]
    # The log-probabilities that a request is shown come before any edits, so it takes a pass to find them.
    steps = [work.start_step(fork.path, Pause(max_tokens=1), logit_bias={fork.token: MAX_BIAS}) for fork in forks]
    return (yield from wait(steps))
