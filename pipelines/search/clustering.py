"""Groups a few texts by their words. Importing scikit-learn for this would stall every request for seconds."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_WORD = re.compile(r"\w\w+")
_ROUNDS = 16


def cluster_shares(texts: Sequence[str], clusters: int, random: np.random.Generator) -> NDArray[np.float64]:
    """For each text, the share of them that is in its cluster, by k-means on TF-IDF."""
    vectors = tf_idf(texts)
    products = vectors @ vectors.T

    def distances(centres: NDArray[np.float64]) -> NDArray[np.float64]:
        """Squared, from each centre to each text. A centre is a mixture of the texts."""
        along = centres @ products
        return np.asarray(products.diagonal() - 2 * along + (along * centres).sum(1, keepdims=True)).round(9)

    alone = np.eye(len(texts))
    seeds = [random.choice(len(texts))]
    while len(seeds) < clusters and (gaps := distances(alone[seeds]).min(0)).any():  # k-means++
        seeds.append(random.choice(len(texts), p=gaps / gaps.sum()))
    centres = alone[seeds]
    for _ in range(_ROUNDS):
        labels = distances(centres).argmin(0)
        members = labels == np.unique(labels)[:, None]
        centres = members / members.sum(1, keepdims=True)
    return np.asarray(np.bincount(labels)[labels] / len(texts))


def tf_idf(texts: Sequence[str]) -> NDArray[np.float64]:
    """A row of length 1 for each text, or of zeros if it has no word."""
    bags = [Counter(_WORD.findall(text.lower())) for text in texts]
    words = sorted(set[str]().union(*bags))
    counts = np.array([[bag[word] for word in words] for bag in bags], np.float64)
    rows = counts * (1 + np.log((1 + len(texts)) / (1 + np.count_nonzero(counts, axis=0))))
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1))
