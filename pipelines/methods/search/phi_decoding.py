"""Phi-decoding: a beam of lines, sampled by each rollout's gain in confidence and by how many rollouts resemble it.

Unlikely lines are pruned before their rollouts, and the search ends once most rollouts fall in one cluster.
"""

from dataclasses import dataclass

import numpy as np

from outrider.pipelines.engine.request import Pause
from outrider.pipelines.registry.search import register_search
from outrider.pipelines.search.clustering import cluster_shares
from outrider.pipelines.search.lookahead import LineOptions, mean_logprob, softmax
from outrider.pipelines.search.path import Path
from outrider.pipelines.search.search import Search, Searching
from outrider.platform.settings.schema import option

Beam = dict[Path, float]  # each path with the confidence of its last rollout


@dataclass(frozen=True)
class Options(LineOptions):
    beams: int = option(4, "The beam width", low=1, high=32, search=(1, 4))
    branches: int = option(4, "Next lines sampled for each path", low=1, high=32, search=(2, 8))
    rounds: int = option(8, "The most lines that are searched for", low=1, high=1024, search=(2, 8))
    least_rounds: int = option(5, "Rounds before agreement can end the search", low=1, high=1024)
    agreement: float = option(0.69, "The search ends once one cluster has this share of the rollouts", low=0, high=1)
    clusters: int = option(3, "Clusters that the rollouts are grouped into, by their words", low=1, high=32)
    deviations: float = option(1.0, "Prune a line this many standard deviations below the mean confidence", low=0)
    lookahead: int = option(1024, "The most tokens in a rollout", low=1, high=1 << 20, search=(32, 1024))
    choice_temperature: float = option(0.1, "The temperature for choosing lines", low=1e-6, high=1000)


def search(work: Search, options: Options) -> Searching[Path]:
    beam: Beam = {work.root: 0.0}
    for count in range(1, options.rounds + 1):
        beam, agreement = yield from _round(work, options, beam)
        work.settle(*beam)
        if all(path.finish for path in beam) or (count >= options.least_rounds and agreement >= options.agreement):
            break
    replies = yield from work.rivals(list(beam))
    gains = np.array([mean_logprob(reply.steps[-1:]) for reply in replies]) - list(beam.values())
    support = cluster_shares([reply.steps[-1].text for reply in replies], 2, work.random)
    weights = softmax(np.where(support == support.max(), gains, -np.inf), options.choice_temperature)
    return replies[work.random.choice(len(replies), p=weights)]


def _round(work: Search, options: Options, beam: Beam) -> Searching[tuple[Beam, float]]:
    """Extends the beam by one line. A finished path stays a candidate, with its last line as its rollout."""
    parents = list(beam) * options.branches * (options.beams if work.root in beam else 1)
    children = yield from work.rivals(parents, options.line)
    before = {path: beam[parent] for path, parent in zip(children, parents, strict=True)}
    lines = _pruned(list(before), options)
    rollouts = [path.steps[-1] for path in (yield from work.rivals(lines, Pause(max_tokens=options.lookahead)))]
    values = np.array([mean_logprob([rollout]) for rollout in rollouts])
    support = cluster_shares([rollout.text for rollout in rollouts], options.clusters, work.random)
    weights = (softmax(values - [before[line] for line in lines], options.choice_temperature) + softmax(support)) / 2
    chosen = work.random.choice(len(lines), min(options.beams, len(lines)), replace=False, p=weights)
    work.stats.count("rollouts", sum(not line.finish for line in lines))
    return {lines[index]: values[index] for index in chosen}, support.max()


def _pruned(paths: list[Path], options: Options) -> list[Path]:
    values = np.array([mean_logprob(path.steps[-1:]) for path in paths])
    threshold = min(values.mean() - options.deviations * values.std(), np.sort(values)[-options.beams :][0])
    return [path for path, value in zip(paths, values, strict=True) if value >= threshold]


register_search(
    search,
    Options,
    name="phi-decoding",
    summary="A beam of lines, sampled by their rollouts' gain in confidence and by how those rollouts cluster.",
    paper="Xu et al., φ-Decoding: Adaptive Foresight Sampling for Balanced Inference-Time Exploration and Exploitation",
    deviations="Unlike in the authors' code, lines and rollouts are sampled alike, a beam that pruning leaves short is "
    "filled with the likeliest lines, and the round that ends the search keeps its lines.",
    return_token_stats=True,
)
