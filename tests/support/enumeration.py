"""Every outcome of a round on two toy models, with its exact probability. The drafter and rule are the real ones."""

from collections import defaultdict
from contextlib import contextmanager
from functools import cache
from itertools import product
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from outrider.pipelines.registry.method import find_method
from outrider.pipelines.speculative.drafter import DrafterContext, Sync
from outrider.pipelines.speculative.drafters import factory
from outrider.pipelines.speculative.drafters.draft_model import DraftModelExpander
from outrider.pipelines.speculative.expander import Expander
from outrider.pipelines.speculative.rng import KeyedRNG
from outrider.platform.core.segments import Readout
from outrider.platform.sampling.params import SamplingParams
from outrider.platform.sampling.sampler import Sampler
from tests.support.decoders import DRAFT_COST, TARGET_COST

TOY_METHODS = [
    *("rejection-sampling", "block-verification", "multi-candidate-sd", "spectr", "gbv", "fuzzy-sd", "judge-decoding"),
    *("speculative-contrastive", "sequoia", "dyspec", "graft", "svip", "specdec-plus-plus", "recursive-sd"),
]

TOKENS, PROMPT = 3, [0]
TARGET_SAMPLE = TOKENS  # stands for whatever the target drew at a row


@cache
def toy(model, path):
    """A distribution that depends on the whole text."""
    return np.random.default_rng([model, *path, 7]).dirichlet([1.5] * TOKENS)


def plain(params, path):
    """Worked out apart from the code under test."""
    logits = np.log(toy(0, path)) - params.frequency_penalty * np.bincount(np.array(path, int), minlength=TOKENS)
    weights = np.exp(logits / params.temperature)
    weights[np.argsort(-weights)[params.top_k or TOKENS :]] = 0
    return weights / weights.sum()


class ToyExpander(Expander):
    def __init__(self, beliefs=lambda path: toy(1, path)):
        self.beliefs = beliefs

    def expand(self, frontiers, choices):
        ranked = {
            node: sorted(enumerate(self.beliefs(node.path)), key=lambda pair: -pair[1])[:choices]
            for nodes in frontiers.values()
            for node in nodes
        }
        return {node: {token: float(q) for token, q in own if q} for node, own in ranked.items()}


class SmallCacheExpander(DraftModelExpander):
    """The toy's guesses, at the nodes that a real draft model's cache of so many slots has room for."""

    def __init__(self, slots):
        super().__init__(SimpleNamespace(num_kv_slots=slots, max_model_len=99, vocab_size=TOKENS), TOKENS)

    def expand(self, frontiers, choices):
        return ToyExpander().expand({None: super().expand(frontiers, choices)}, choices)

    def _forward(self, segments):
        return [Readout([[0]] * len(each.output_spec.rows), [[1.0]] * len(each.output_spec.rows)) for each in segments]


def toy_method(name, options, guesser=None):
    """The method's acceptance rule, and its drafter, which takes the toy for the draft model."""
    method = find_method(name)
    options = method.configure(options)
    with patch.object(factory, "DraftModelExpander", lambda model, vocab_size: guesser or ToyExpander()):
        drafter = method.make_drafter(options, DrafterContext(TOKENS, SimpleNamespace(), TARGET_COST, DRAFT_COST))
    return method.acceptance_rule(options), drafter


def propose(drafter, params, max_depth=9, max_nodes=99, seed=0):
    drafter.release(sync := Sync(0, 0, PROMPT, Sampler(params, seed, 0, 1), max_depth, max_nodes), True)
    return drafter.propose([sync])[0]


def verified(tree, params):
    """What a rule is given."""
    paths, sampler = tree.paths(), Sampler(params, 0, 0, 1)
    logits = torch.tensor(np.log([toy(0, path) for path in paths]))
    return (
        tree,
        Readout([[TARGET_SAMPLE]] * len(paths), logits=logits),
        [sampler.metadata(PROMPT, path) for path in paths],
    )


def outcomes(run):
    """Runs it once for each way that the dice can fall. Gives each result with its probability."""
    scripts = [()]

    def pick(dice, weights):
        nonlocal chance
        weights = np.asarray(weights) / np.sum(weights)
        if len(taken) == len(script):
            first, *others = np.flatnonzero(weights).tolist()
            scripts.extend((*taken, other) for other in others)
            script.append(first)
        taken.append(script[len(taken)])
        chance *= weights[taken[-1]]
        return taken[-1]

    results = []
    with _loaded(pick):
        while scripts:
            script, taken, chance = list(scripts.pop()), [], 1.0
            result = run()
            results.append((result, chance))
    return results


@contextmanager
def _loaded(pick):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(KeyedRNG, "pick", pick)
        patch.setattr(KeyedRNG, "flip", lambda dice, chance: bool(pick(dice, [max(0, 1 - chance), min(1, chance)])))
        yield


def round_distribution(drafter, rule, params, **limits):
    """The probability of each run of tokens that it may commit."""
    trees, law = {}, defaultdict(float)
    for tree, chance in outcomes(lambda: propose(drafter, params, **limits)):
        trees.setdefault(repr(tree), [tree, 0.0])[1] += chance
    for tree, drafted in trees.values():
        paths, given = tree.paths(), verified(tree, params)
        for (rows, token), chance in outcomes(lambda given=given: rule(*given)):
            assert [tree.parents[row - 1] for row in rows[1:]] == rows[:-1]
            path = paths[rows[-1]]
            for last, own in enumerate(plain(params, path)) if token == TARGET_SAMPLE else [(token, 1.0)]:
                law[*path, last] += drafted * chance * own
    return law


def distance(law, reference):
    """Total variation from decoding by `reference(path)`, which also finishes the runs that are short."""

    def chance(text, start):
        return np.prod([reference(text[:at])[text[at]] for at in range(start, len(text))])

    reference, longest = cache(reference), max(map(len, law))
    return 0.5 * sum(
        abs(sum(law.get(text[:n], 0) * chance(text, n) for n in range(1, longest + 1)) - chance(text, 0))
        for text in product(range(TOKENS), repeat=longest)
    )


def mean_length(law):
    return sum(len(run) * chance for run, chance in law.items())


def sampled(**changes):
    return SamplingParams(**{"temperature": 1.0} | changes)
