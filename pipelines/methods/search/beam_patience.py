"""Beam search over tokens, which goes on until `patience` times `beams` replies have finished.

At a patience of 1 it is the usual first come, first served search. It draws nothing, so the temperature has no effect.
"""

from dataclasses import dataclass

from outrider.pipelines.registry.search import register_search
from outrider.pipelines.search.options import SearchOptions
from outrider.pipelines.search.path import Path
from outrider.pipelines.search.search import Search, Searching
from outrider.pipelines.search.token_branching import append_tokens, top_next_tokens
from outrider.platform.settings.schema import option


@dataclass(frozen=True)
class Options(SearchOptions):
    beams: int = option(4, "Paths that are kept", low=1, high=64, search=(2, 8))
    patience: float = option(2.0, "Finished replies to wait for, for each beam", low=0.01, high=100, search=(0.5, 4.0))
    length_penalty: float = option(1.0, "A reply's log-probability is over its length to this power", low=-10, high=10)


def search(work: Search, options: Options) -> Searching[Path]:
    beam, finished = {work.root: 0.0}, dict[Path, float]()
    while beam and len(finished) < options.beams * options.patience:
        forks = yield from top_next_tokens(work, list(beam), 2 * options.beams)  # so that enough of them go on
        ranked = sorted(((beam[fork.path] + fork.logprob, fork) for fork in forks), key=lambda pair: -pair[0])
        beam, seen = {}, 0
        while wanted := ranked[seen : min(seen + options.beams - len(beam), 2 * options.beams)]:
            paths = yield from append_tokens(work, [fork for _, fork in wanted])
            for (total, _), path in zip(wanted, paths, strict=True):
                if not path.finish:
                    beam[path] = total
                elif seen < options.beams:  # an ending counts only if it had a place in the beam
                    finished[path] = total / path.length**options.length_penalty
                seen += 1
        best = sorted(finished, key=lambda path: -finished[path])[:1]
        work.settle(*beam, *best)
    return best[0]


register_search(
    search,
    Options,
    name="beam-patience",
    summary="Beam search over tokens that waits for more finished replies than it has beams.",
    paper="Kasai et al., Beam Decoding with Controlled Patience",
    return_token_stats=True,
)
