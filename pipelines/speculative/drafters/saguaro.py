"""How Saguaro shares its branches among the slots at which a verification can end.

Saguaro's drafter. While the target verifies, it drafts on from the likeliest outcomes of that verification.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

from outrider.pipelines.speculative.draft_sampling import DraftSampler, sample_draft_token
from outrider.pipelines.speculative.drafter import History
from outrider.pipelines.speculative.drafters.async_drafter import DraftChain, PersistentTreeDrafter
from outrider.pipelines.speculative.expander import Expander
from outrider.pipelines.speculative.tree import Node, Tree
from outrider.platform.sampling.sampler import derive_key

_FEW, _MORE = 1, 4  # guesses, whose two miss rates give the slope of the power law


class FanOutModel:
    """The paper's model, fitted from outcomes: a draft token is accepted at one rate, and F guesses miss as F^-r."""

    ranks_needed = _MORE + 1  # one of a slot's guesses is the drafted token

    def __init__(self) -> None:
        # The priors are worth ten observations of an acceptance of 0.8, and of r = 1.
        self._accepted, self._tested = 8, 10
        self._missed_by_few, self._missed_by_more = 8, 2

    def observe(self, accepted: int, drafted: int, rank: int | None) -> None:
        """`rank` is that of the target's token among the guesses at its slot, from 0."""
        self._accepted += accepted
        self._tested += min(accepted + 1, drafted)
        self._missed_by_few += rank is None or rank >= _FEW
        self._missed_by_more += rank is None or rank >= _MORE

    def geometric(self, drafted: int, budget: int) -> list[int]:
        power = math.log(self._missed_by_few / self._missed_by_more, _MORE / _FEW)
        return geometric_fan_out(self._accepted / self._tested, power, drafted, budget)


def geometric_fan_out(acceptance: float, power: float, drafted: int, budget: int) -> list[int]:
    """For each number of accepted tokens, the guesses that together hit most often."""
    ends = [acceptance**slot * (1 - acceptance) for slot in range(drafted)] + [acceptance**drafted]
    return apportion([chance ** (1 / (1 + power)) for chance in ends], budget)


def apportion(weights: list[float], budget: int) -> list[int]:
    """Whole shares, by largest remainder."""
    exact = [budget * weight / sum(weights) for weight in weights]
    shares = [int(share) for share in exact]
    for index in sorted(range(len(exact)), key=lambda i: shares[i] - exact[i])[: budget - sum(shares)]:
        shares[index] += 1
    return shares


_LARGEST_JIT_BATCH = 2  # by the paper's speed model, at a hit rate of 0.8 and a draft that takes 0.6 of a pass

_Outcome = tuple[Node, int, float]  # the last accepted node, the token after it, and the drafter's confidence in that


@dataclass(frozen=True)
class SaguaroSettings:
    length: int
    branches: int
    fan_out: Literal["geometric", "uniform", "confidence"]
    fallback: Literal["auto", "jit", "fast"]
    damping: float  # Saguaro sampling's factor, which applies only if draft tokens are sampled


class SaguaroDrafter(PersistentTreeDrafter):
    """The cache is the tree itself: an outcome is a path from the root, and its draft is the chain beneath it."""

    def __init__(self, guesser: Expander, quick: Expander, settings: SaguaroSettings, sampler: DraftSampler) -> None:
        """`quick` makes the drafts of the fast fallback."""
        ranks = max(FanOutModel.ranks_needed, 2 + 2 * settings.branches // (settings.length + 1))
        super().__init__(guesser, ranks, sampler)
        self._quick, self._settings, self._fit = quick, settings, FanOutModel()
        self._sent: dict[History, tuple[DraftChain, int]] = {}  # each with the length of the text that it followed

    def draft(self, histories: list[History]) -> list[Tree]:
        fallback = self._settings.fallback
        waits = fallback == "jit" or (fallback == "auto" and len(histories) <= _LARGEST_JIT_BATCH)
        hits = [self._look_up(history) for history in histories]
        chains = [DraftChain(h, self.root(h), min(self._settings.length, h.max_depth)) for h in histories]
        if waits:
            self.grow(chains)
        else:
            for chain in chains:
                next(self.extend_chain(chain), None)  # as far as the chain goes without a forward pass
                if not chain.nodes:
                    self._copy(chain)
        trees = [self._sampler.to_tree(chain.start, chain.nodes) for chain in chains]
        for chain, tree, hit in zip(chains, trees, hits, strict=True):
            self._sent[chain.history] = chain, len(chain.history.tokens)
            tree.counts.update(cache_lookups=int(hit is not None), cache_hits=int(bool(hit)))
        return trees

    def prepare(self, request_ids: list[int]) -> None:
        sent = [self._sent[history][0] for id in request_ids if (history := self._histories.get(id)) in self._sent]
        slots = {chain.history: [chain.start, *chain.nodes][: chain.history.max_depth - 1] for chain in sent}
        slots = {history: nodes for history, nodes in slots.items() if history.max_depth > 1}
        self.expand_nodes(slots)
        branches = []
        for history, nodes in slots.items():
            for node, token, chance in self._likely_outcomes(nodes):
                head = node.children.get(token) or node.add(token, chance)
                branches.append(DraftChain(history, head, min(self._settings.length, history.max_depth - head.depth)))
        self.grow(branches)

    def add_child(self, chain: DraftChain) -> None:
        settings, tip, history = self._settings, chain.tip, chain.history
        if not self._sampler.samples or not (draw := history.sampler.metadata(history.tokens, tip.path)).temperature:
            super().add_child(chain)
            return
        assert tip.next_token_probs
        # Damping the tokens that will be cached, and the one that may be drafted, moves the residual onto them.
        damped = self._shares(settings.length)[len(chain.nodes)] + 1
        # Which outcomes are prepared depends on the chain that was sent, so a branch must not reuse its noise.
        draw = replace(draw, noise_key=derive_key(draw.noise_key, hash((*history.output_tokens, *tip.path))))
        token, odds = sample_draft_token(tip.next_token_probs, draw, damped, settings.damping)
        tip.add(token, tip.next_token_probs[token]).proposal_probs = odds

    def forget(self, history: History, finished: bool) -> None:
        self._sent.pop(history, None)
        self._quick.forget(history, finished)
        super().forget(history, finished)

    def _look_up(self, history: History) -> bool | None:
        """Whether the last verification's outcome was foreseen. None if there was none, or no draft is wanted."""
        chain, length = self._sent.pop(history, (None, 0))
        if not chain or not history.max_depth or length == len(history.tokens):
            return None
        accepted, token = len(history.tokens) - length - 1, history.tokens[-1]
        if accepted > len(chain.nodes):  # a grammar lengthened the draft
            return False
        slot, drafted = [chain.start, *chain.nodes][accepted], chain.nodes[accepted : accepted + 1]
        guesses = [guess for guess in slot.next_token_probs or () if all(guess != node.token for node in drafted)]
        self._fit.observe(accepted, len(chain.nodes), guesses.index(token) if token in guesses else None)
        return token in slot.children

    def _likely_outcomes(self, slots: list[Node]) -> list[_Outcome]:
        """A token that was drafted cannot also be the correction at its slot."""
        candidates = [
            [
                (node, token, chance)
                for token, chance in (node.next_token_probs or {}).items()
                if not after or token != after.token
            ]
            for node, after in pairwise([*slots, None])
            if node
        ]
        if self._settings.fan_out == "confidence":  # each slot's best first: a drafter can be right and yet unsure
            places = ((place > 0, each) for own in candidates for place, each in enumerate(own))
            ranked = sorted(places, key=lambda pair: (pair[0], -pair[1][0].value * pair[1][2]))
            return [each for _, each in ranked[: self._settings.branches]]
        return [
            each for own, share in zip(candidates, self._shares(len(slots) - 1), strict=True) for each in own[:share]
        ]

    def _shares(self, drafted: int) -> list[int]:
        if self._settings.fan_out == "uniform":
            return apportion([1.0] * (drafted + 1), self._settings.branches)
        return self._fit.geometric(drafted, self._settings.branches)

    def _copy(self, chain: DraftChain) -> None:
        while len(chain.nodes) < chain.length:
            if not (guesses := self._quick.expand({chain.history: [chain.tip]}, 1)[chain.tip]):
                break
            chain.nodes += chain.tip.add_path(guesses)
