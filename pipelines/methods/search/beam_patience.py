"""Beam search over tokens, which goes on until `patience` times `beams` replies have finished.

A patience of 1 gives the usual first come, first served search. Nothing is sampled, so the temperature has no effect.
"""

from dataclasses import dataclass

from outrider.pipelines.registry.search import register_search
from outrider.pipelines.search.options import SearchOptions
from outrider.pipelines.search.search import Path, Search, Searching, append_tokens, top_next_tokens
from outrider.platform.settings.schema import option


@dataclass(frozen=True)
class Options(SearchOptions):
    """The options of `beam-patience`."""

    beams: int = option(4, "The beam width", low=1, high=64, search=(2, 8))
    patience: float = option(2.0, "Finished replies to wait for, per beam", low=0.01, high=100, search=(0.5, 4.0))
    length_penalty: float = option(1.0, "A reply's score is its log-probability / length ** this", low=-10, high=10)


def search(work: Search, options: Options) -> Searching[Path]:
    beam, finished = {work.root: 0.0}, dict[Path, float]()
    while beam and len(finished) < options.beams * options.patience:
        candidates = yield from top_next_tokens(work, list(beam), 2 * options.beams)  # some of them will end the reply
        ranked = sorted(((beam[each.path] + each.logprob, each) for each in candidates), key=lambda pair: -pair[0])
        beam, seen = {}, 0
        while wanted := ranked[seen : min(seen + options.beams - len(beam), 2 * options.beams)]:
            paths = yield from append_tokens(work, [each for _, each in wanted])
            for (total, _), path in zip(wanted, paths, strict=True):
                if not path.finish:
                    beam[path] = total
                elif seen < options.beams:  # a finished path counts only if it ranks within the beam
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
