"""Files that drafters load: a corpus index, and a fork predictor with random weights."""

import random
from functools import cache
from pathlib import Path

import torch

from outrider.pipelines.speculative.retrieval.corpus_index import write_index
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.models.predictors.fork_predictor import FILE_NAME, ForkNetwork, predictor_bytes
from tests.support.decoders import LETTERS


@cache
def letters_index(model):
    """Writes an index that holds nearly every run of five letters."""
    path = Path(model).with_suffix(".index")
    write_index(path, [random.Random(0).choices(list(LETTERS), k=4000)], Checkpoint(model))
    return str(path)


def random_fork_predictor(folder, target, parts=3):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = ForkNetwork(64 * parts).eval().requires_grad_(False)
        for layer in network.layers:
            layer.weight.normal_()
    (folder / FILE_NAME).write_bytes(predictor_bytes(network.state_dict(), Checkpoint(target), 4))
    return network
