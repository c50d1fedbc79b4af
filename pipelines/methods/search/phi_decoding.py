"""Phi-decoding: a beam of lines, sampled by each rollout's gain in confidence and by how many rollouts resemble it.

Unlikely lines are pruned before their rollouts, and the search ends once most rollouts fall in one cluster.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from outrider.pipelines.engine.request import Pause
from outrider.pipelines.registry.search import register_search
from outrider.pipelines.search.options import LineOptions
from outrider.pipelines.search.search import Path, Search, Searching, mean_logprob, softmax
from outrider.platform.settings.schema import option

Beam = dict[Path, float]  # each path with the confidence of its last rollout

_WORD = re.compile(r"\w\w+")
_KMEANS_ITERATIONS = 16


@dataclass(frozen=True)
class Options(LineOptions):
    """The options of `phi-decoding`."""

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


def cluster_shares(texts: Sequence[str], clusters: int, random: np.random.Generator) -> NDArray[np.float64]:
    """For each text, the fraction of all texts that are in its cluster, by k-means on TF-IDF vectors.

    scikit-learn is not used, since its import would stall every request for seconds.
    """
    vectors = tf_idf(texts)
    products = vectors @ vectors.T

    def distances(centres: NDArray[np.float64]) -> NDArray[np.float64]:
        """The squared distance from each centre to each text. A centre is a weighted mean of the texts."""
        along = centres @ products
        return np.asarray(products.diagonal() - 2 * along + (along * centres).sum(1, keepdims=True)).round(9)

    identity = np.eye(len(texts))
    seeds = [random.choice(len(texts))]
    while len(seeds) < clusters and (gaps := distances(identity[seeds]).min(0)).any():  # k-means++
        seeds.append(random.choice(len(texts), p=gaps / gaps.sum()))
    centres = identity[seeds]
    for _ in range(_KMEANS_ITERATIONS):
        labels = distances(centres).argmin(0)
        members = labels == np.unique(labels)[:, None]
        centres = members / members.sum(1, keepdims=True)
    return np.asarray(np.bincount(labels)[labels] / len(texts))


def tf_idf(texts: Sequence[str]) -> NDArray[np.float64]:
    """A unit vector for each text, or a zero vector for a text without words."""
    bags = [Counter(_WORD.findall(text.lower())) for text in texts]
    words = sorted(set[str]().union(*bags))
    counts = np.array([[bag[word] for word in words] for bag in bags], np.float64)
    rows = counts * (1 + np.log((1 + len(texts)) / (1 + np.count_nonzero(counts, axis=0))))
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1))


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
