"""Clusters a few texts by their words, without scikit-learn, whose import would stall every request for seconds."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_WORD = re.compile(r"\w\w+")
_KMEANS_ITERATIONS = 16


def cluster_shares(texts: Sequence[str], clusters: int, random: np.random.Generator) -> NDArray[np.float64]:
    """For each text, the fraction of all texts that are in its cluster, by k-means on TF-IDF vectors."""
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
