"""Beam search over steps. Each kept path is continued in several ways, and the best scored of them all are kept."""

from dataclasses import dataclass

from outrider.pipelines.engine.request import Pause
from outrider.pipelines.registry.search import register_search
from outrider.pipelines.search.options import RewardOptions, step_tokens_option
from outrider.pipelines.search.search import Path, Search, Searching
from outrider.platform.settings.schema import option


@dataclass(frozen=True)
class Options(RewardOptions):
    """The options of `reward-beam`."""

    beams: int = option(2, "The beam width", low=1, high=256, search=(1, 4))
    branches: int = option(4, "Next steps sampled for each path", low=1, high=256, search=(2, 8))
    step_tokens: int = step_tokens_option()


def search(work: Search, options: Options) -> Searching[Path]:
    """A finished path keeps its place in the beam only while it outscores the others."""
    step, rewards = Pause((options.separator,), options.step_tokens), dict[Path, float]()
    beam, parents = list[Path](), [work.root] * options.beams
    while parents:
        children = yield from work.rivals([path for path in parents for _ in range(options.branches)], step)
        distinct = list({(path.text, path.finish): path for path in reversed(children)}.values())[::-1]
        rewards |= zip(distinct, (yield from work.score(distinct)), strict=True)
        beam = sorted([*(path for path in beam if path.finish), *distinct], key=lambda p: -rewards[p])[: options.beams]
        parents = [path for path in beam if not path.finish]
        work.settle(*beam)
    return beam[0]


register_search(
    search,
    Options,
    name="reward-beam",
    summary="Beam search over steps, ranked by the scorer.",
    paper="Snell et al., Scaling LLM Test-Time Compute Optimally can be More Effective than Scaling Model Parameters",
    deviations="Duplicate steps count once. A finished path stays only while it outscores the others.",
)
