"""Cautious next token prediction: at high entropy, samples several clauses and keeps the lowest perplexity."""

import math
from dataclasses import dataclass

from outrider.pipelines.engine.request import Pause
from outrider.pipelines.registry.search import register_search
from outrider.pipelines.search.options import SearchOptions, candidates_option, step_tokens_option
from outrider.pipelines.search.search import Path, Search, Searching, mean_logprob
from outrider.platform.core.errors import InputError
from outrider.platform.settings.schema import option

PUNCTUATION = tuple(".,?!:;)]}\n")


@dataclass(frozen=True)
class Options(SearchOptions):
    """The options of `cntp`."""

    n: int = candidates_option(10, "The most samples of one clause")
    low: float = option(0.01, "The entropy, in nats, above which a clause is sampled more often", low=0)
    high: float = option(1.5, "The entropy at which a clause is sampled n times", low=0, search=(1.0, 4.0))
    step_tokens: int = step_tokens_option(32)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.high <= self.low:
            raise InputError(f"high must be above low, which is {self.low}.", key=("high",), value=self.high)

    def trials(self, entropy: float) -> int:
        return max(1, min(self.n, math.floor(self.n * (entropy - self.low) / (self.high - self.low))))

    @property
    def branching_entropy(self) -> float | None:
        """The least entropy that gets two trials."""
        return self.low + 2 * (self.high - self.low) / self.n if self.n > 1 else None


def search(work: Search, options: Options) -> Searching[Path]:
    until_uncertain = Pause(max_tokens=options.step_tokens, entropy=options.branching_entropy)
    clause = Pause(PUNCTUATION, options.step_tokens)
    path, entropy = work.root, None
    while not path.finish:
        if entropy is None:  # a step reveals its first token's entropy, and is kept if that entropy is low
            [extended] = yield from work.extend([path], until_uncertain)
            entropy = extended.steps[-1].token_stats[0].entropy
            if options.trials(entropy) == 1:
                path, entropy = extended, extended.steps[-1].next_entropy
        else:
            trials = yield from work.rivals([path] * options.trials(entropy), clause)
            path, entropy = max(trials, key=lambda trial: mean_logprob(trial.steps[-1:])), None
        work.settle(path)
    return path


register_search(
    search,
    Options,
    name="cntp",
    summary="Samples a clause more times the less sure the model is, and keeps the one of lowest perplexity.",
    paper="Wang et al., Cautious Next Token Prediction",
    deviations="Entropy and perplexity are taken at temperature 1. The authors' code takes the entropy after the "
    "temperature and the filters.",
    return_token_stats=True,
)
