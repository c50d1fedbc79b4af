"""Weak-to-strong decoding: a small aligned model opens the reply, and the target takes over once it is confident.

The opening is kept up to the first `window` consecutive tokens that the target finds likely enough. If there are no
such tokens, the whole opening is kept.
"""

import math
from dataclasses import dataclass

from outrider.pipelines.engine.request import Pause
from outrider.pipelines.registry.search import register_search
from outrider.pipelines.search.options import SearchOptions
from outrider.pipelines.search.search import Path, Search, Searching, wait
from outrider.platform.settings.schema import option


@dataclass(frozen=True)
class Options(SearchOptions):
    """The options of `weak-to-strong-decoding`."""

    opening: int = option(512, "The most tokens that the draft model writes", low=1, high=1 << 20, search=(16, 512))
    window: int = option(6, "Consecutive tokens that the target must find likely", low=1, high=1024, search=(2, 12))
    threshold: float = option(0.8, "The geometric mean probability to reach", low=0, high=1, search=(0.3, 0.95))


def search(work: Search, options: Options) -> Searching[Path]:
    path = work.root
    if work.can_generate(path, "draft"):
        [path] = yield from work.extend([path], Pause(max_tokens=options.opening), "draft")
        [logprobs] = yield from wait([work.start_logprobs(path)])
        for end in range(options.window, min(len(logprobs) + 1, path.length)):
            if math.exp(sum(logprobs[end - options.window : end]) / options.window) >= options.threshold:
                path = work.append(work.root, path.ids()[:end], "draft")
                break
        work.settle(path)
    [path] = yield from work.extend([path])
    return path


register_search(
    search,
    Options,
    name="weak-to-strong-decoding",
    summary="The draft model writes the opening, and the target takes over once it finds the opening likely.",
    paper="Song et al., Well Begun is Half Done: Low-resource Preference Alignment by Weak-to-Strong Decoding",
    deviations="Any draft model will do. The paper fine-tunes its own draft model.",
    draft_generates=True,
)
