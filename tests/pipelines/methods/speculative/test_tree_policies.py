"""Checks each tree policy against a case worked by hand or by brute force.

Their sampled forms are proved in tests/pipelines/speculative/test_acceptance_rules.py.
"""

import math
from collections import Counter
from functools import partial
from itertools import combinations, product

import numpy as np
import pytest

from outrider.pipelines.methods.speculative.draft_model.specdec_plus_plus import Options, grow_until_rejection
from outrider.pipelines.methods.speculative.trees import sequoia
from outrider.pipelines.registry.method import find_method
from outrider.pipelines.speculative.drafter import DrafterContext, Sync
from outrider.pipelines.speculative.drafters.tree_drafter import TreeDrafter
from outrider.platform.profiling.cost import CostTable
from outrider.platform.sampling.sampler import Sampler
from tests.support.decoders import assert_nothing_held, decoder, replies, run, total
from tests.support.enumeration import TOY_METHODS, ToyExpander, propose, sampled, toy, toy_method, verified

GREEDY = sampled(temperature=0)
CHANGES = dict.fromkeys(("draft_length", "min_confidence", "paths", "nodes", "max_depth", "width", "alpha"), 1)
CHANGES |= {"rule": "rejection", "candidates": [1], "min_reach": 0.9, "max_entropy": 0, "threshold": 0}
CHANGES |= {"divergence": "tv", "beta": 5}


def drafted(name, options, probs=lambda path: (0.6, 0.3, 0.1), **limits):
    return propose(toy_method(name, options, ToyExpander(probs))[1], GREEDY, **limits).paths()[1:]


def ranks(plan, above=()):
    return [path for rank, own in enumerate(plan) for path in ((*above, rank), *ranks(own, (*above, rank)))]


@pytest.mark.parametrize("name", TOY_METHODS)
def test_every_option_changes_a_round(name):
    def rounds(options):
        rule, drafter = toy_method(name, options)
        trees = [propose(drafter, sampled(), seed=seed) for seed in range(6)]
        return [(tree.paths(), rule.accept(*verified(tree, sampled()))) for tree in trees]

    needs_files = {"predictor", "threshold"} if name == "judge-decoding" else {"predictor"}  # in test_lossy_rules.py
    for key in find_method(name).describe_options().keys() - needs_files:
        assert rounds({key: CHANGES[key]}) != rounds({}), key


@pytest.mark.parametrize("rates", [(0.6, 0.25, 0.1), (0.3, 0.05, 0.5)])
@pytest.mark.parametrize(("nodes", "depth"), [(1, 2), (3, 1), (4, 2), (3, 3)])
def test_sequoia_plans_the_best_of_all_trees(rates, nodes, depth):
    def is_tree(paths):
        return all(p[:-1] in (*paths, ()) and (not p[-1] or (*p[:-1], p[-1] - 1) in paths) for p in paths)

    def worth(paths):
        return sum(math.prod(rates[rank] for rank in path) for path in paths)

    positions = [path for length in range(1, depth + 1) for path in product(range(3), repeat=length)]
    gain, plan = sequoia.planner(rates)(nodes, depth)
    assert gain == pytest.approx(max(map(worth, filter(is_tree, combinations(positions, nodes)))))
    assert worth(ranks(plan)) == pytest.approx(gain) and len(ranks(plan)) == nodes


def test_sequoia_sizes_its_tree_by_the_costs():
    def tree(target, draft):
        return ranks(sequoia.choose_plan(sequoia.Options(), DrafterContext(3, None, target, draft), sequoia.PRIOR))

    flat, cliff = CostTable.flat(1), CostTable([1, 6, 7, 48], [1, 1, 3, 3], 0, 0, 0)
    assert len(tree(flat, CostTable.flat(0.001))) == 32
    assert len(tree(cliff, CostTable.flat(0.001))) == 5
    assert max(map(len, tree(flat, flat))) == 1


def test_sequoia_learns_which_rank_is_right_for_each_tenant():
    drafter = toy_method("sequoia", {"nodes": 4}, ToyExpander(lambda path: (0.6, 0.3, 0.1)))[1]
    [first] = drafter.propose([Sync(1, 0, [0], Sampler(GREEDY, 0, 0, 1), 9, 9)])
    for length in range(1, 100):
        [last] = drafter.propose([Sync(1, length, [1], None, 9, 9)])
    assert first.paths()[-1] == (0, 0, 0, 0) and last.paths()[-1] == (1, 1)
    assert propose(drafter, sampled(temperature=0, cache_salt="another")) == first


def test_dyspec_fills_the_likeliest_position_each_time():
    # The positions are reached with probabilities 1, 0.6, 0.4, 0.36, 0.3 and 0.24.
    order = [(0,), (0, 0), (1,), (0, 0, 0), (1, 0), (0, 1)]
    assert drafted("dyspec", {"nodes": 6}) == order
    assert drafted("dyspec", {"min_reach": 0.38}) == order[:3]
    assert drafted("dyspec", {}, max_depth=1) == [(0,), (1,), (2,)]


def test_recursive_sd_is_a_beam_search_at_temperature_zero():
    beam, expected = [()], []
    for _ in range(3):
        longer = [(*path, token) for path in beam for token in range(3)]
        beam = sorted(longer, key=lambda path: -math.prod(toy(1, path[:n])[t] for n, t in enumerate(path)))[:2]
        expected += beam
    assert drafted("recursive-sd", {"draft_length": 3}, partial(toy, 1)) == expected


def test_recursive_sd_samples_whole_chains_without_replacement():
    """The arrival times are continuous, so this test counts samples and does not enumerate outcomes."""
    chains = {(a, b): (0.7, 0.3)[a] * (0.7, 0.3)[b] for a, b in product(range(2), repeat=2)}
    options = {"rule": "rejection", "draft_length": 2}
    drafter, params = toy_method("recursive-sd", options, ToyExpander(lambda path: (0.7, 0.3)))[1], sampled()
    counts = Counter(tuple(propose(drafter, params, seed=seed).paths()[-2:]) for seed in range(1500))
    for (first, p), (second, q) in product(chains.items(), repeat=2):
        assert counts[first, second] / 1500 == pytest.approx(p * q / (1 - p) if first != second else 0, abs=0.025)


def test_multi_candidate_sd_branches_as_it_is_told():
    assert drafted("multi-candidate-sd", {"candidates": [2, 1]}) == [(0,), (1,), (0, 0), (1, 0)]


@pytest.mark.parametrize("rule", ["match", "rejection"])
def test_svip_ends_with_the_first_token_of_high_entropy(rule):
    def probs(path):
        return (0.5, 0.25, 0.25) if len(path) == 2 else (0.98, 0.01, 0.01)

    limits = np.log(2) * 1.5 + np.array([-0.01, 0.01])
    assert [len(drafted("svip", {"max_entropy": float(h), "rule": rule}, probs)) for h in limits] == [3, 8]


def test_specdec_ends_once_a_rejection_is_likely():
    class Stateful(ToyExpander):
        def expand(self, frontiers, num_candidates):
            for [node] in frontiers.values():
                node.hidden_state = (0.0, 0.9, 0.8, 0.5, 0.5, 0.5)[node.depth]  # the root's state must not count
            return super().expand(frontiers, num_candidates)

    def length(threshold):
        tree_policy = partial(grow_until_rejection, Options(threshold), lambda state: state)
        return len(propose(TreeDrafter(Stateful(), tree_policy, 1), GREEDY).tokens)

    assert [length(threshold) for threshold in (0.05, 0.2, 0.3, 0.7)] == [2, 3, 4, 5]
    assert len(drafted("specdec-plus-plus", {"threshold": 0.7})) == 3  # by confidence: 1 - 0.6 ** 3 is over it


def test_graft_gives_the_pruned_budget_to_retrieved_tokens():
    def tree(threshold):
        options = {"nodes": 4, "max_depth": 4, "threshold": threshold}
        drafter = toy_method("graft", options, ToyExpander(lambda path: (0.6, 0.3, 0.1)))[1]
        logprobs = {(0,): {0: -1.0, 7: -2.0}, (9,): {8: 0.0}, (8,): {0: 0.0}}
        [found] = drafter.propose([Sync(0, 0, [9], Sampler(GREEDY, 0, 0, 1), 9, 9, top_logprobs=logprobs)])
        return found.paths()[1:], found.counts["grafted"]

    assert tree(0.1) == ([(0,), (0, 0), (1,), (0, 0, 0)], 0)
    assert tree(0.5) == ([(0,), (0, 0), (8,), (8, 0)], 2)
    assert tree(0.7) == ([(0,), (8,), (8, 0), (8, 0, 0)], 3)


@pytest.mark.parametrize("name", ["sequoia", "dyspec", "recursive-sd", "svip", "specdec-plus-plus"])
def test_a_tree_policy_runs_under_its_papers_rule(name, tiny):
    expected = replies(run(decoder("plain", tiny()), max_tokens=8))
    made = decoder(name, tiny(), tiny(blur=0.05), {"rule": "rejection"})
    assert replies(run(made, max_tokens=8)) == expected
    outputs = run(made, max_tokens=8, temperature=1)
    assert 0 < total(outputs, "accepted") < total(outputs, "drafted")
    assert_nothing_held(made)
