"""Speculative speculative decoding (Saguaro): the next draft is ready before the target has verified the last.

While the target verifies a draft, the drafter drafts on from that verification's likeliest outcomes. An outcome is a
number of accepted tokens, and the target's own token after them. The fan-out is how many outcomes are prepared for each
number of accepted tokens.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

from outrider.pipelines.registry.speculative import ParallelOptions, borrow_drafter, register_speculative
from outrider.pipelines.speculative.draft_sampling import DraftSampler, sample_draft_token
from outrider.pipelines.speculative.drafter import DrafterContext, History
from outrider.pipelines.speculative.drafters.async_drafter import DraftChain, PersistentTreeDrafter
from outrider.pipelines.speculative.expander import DrafterAsExpander, Expander
from outrider.pipelines.speculative.loops.sequential import SequentialLoop
from outrider.pipelines.speculative.tree import Node, Tree
from outrider.platform.core.errors import InputError
from outrider.platform.sampling.sampler import derive_key
from outrider.platform.settings.schema import option

_FEW, _MORE = 1, 4  # two fan-outs, whose miss rates give the exponent of the power law
_LARGEST_JIT_BATCH = 2  # by the paper's speed model, at a hit rate of 0.8 and a draft that takes 0.6 of a forward pass

_Outcome = tuple[Node, int, float]  # the last accepted node, the token after it, and the confidence in that token


@dataclass(frozen=True)
class Options(ParallelOptions):
    """The options of `saguaro`."""

    draft_length: int = option(4, "The number of tokens in a draft", low=1, high=64, search=(2, 8))
    branches: int = option(24, "How many verification outcomes get a prepared draft", low=1, high=1024, search=(2, 32))
    fan_out: Literal["geometric", "uniform", "confidence"] = option(
        "confidence", "How the branches are shared among the positions of a draft", search=["geometric", "confidence"]
    )
    fallback: Literal["auto", "jit", "fast"] = option(
        "auto",
        "What to do after an outcome that was not prepared: `jit` drafts while the target waits, and `fast` copies "
        "an n-gram. `auto` is `jit` in a batch of 1 or 2",
    )
    sampler_x: float = option(
        1.0, "Saguaro sampling's factor on the probability of drafting a prepared outcome's token", low=0, high=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sampler_x != 1 and self.rule != "rejection":
            raise InputError("sampler_x shapes the residual of rejection sampling. Set rule=rejection too.")


class FanOutModel:
    """The paper's model, fitted online: draft tokens are accepted at one rate, and a fan-out of F misses as F^-r."""

    ranks_needed = _MORE + 1  # one of a node's candidates is the drafted token

    def __init__(self) -> None:
        # The priors are worth ten observations of an acceptance of 0.8, and of r = 1.
        self._accepted, self._tested = 8, 10
        self._missed_by_few, self._missed_by_more = 8, 2

    def observe(self, accepted: int, drafted: int, rank: int | None) -> None:
        """`rank` is that of the target's token among the last accepted node's other candidates, from 0."""
        self._accepted += accepted
        self._tested += min(accepted + 1, drafted)
        self._missed_by_few += rank is None or rank >= _FEW
        self._missed_by_more += rank is None or rank >= _MORE

    def geometric(self, drafted: int, budget: int) -> list[int]:
        power = math.log(self._missed_by_few / self._missed_by_more, _MORE / _FEW)
        return geometric_fan_out(self._accepted / self._tested, power, drafted, budget)


def geometric_fan_out(acceptance: float, power: float, drafted: int, budget: int) -> list[int]:
    """Returns the fan-out for each number of accepted tokens that gives the highest hit rate within `budget`."""
    ends = [acceptance**count * (1 - acceptance) for count in range(drafted)] + [acceptance**drafted]
    return apportion([prob ** (1 / (1 + power)) for prob in ends], budget)


def apportion(weights: list[float], budget: int) -> list[int]:
    """Splits `budget` into whole shares in proportion to the weights, by the largest remainder method."""
    exact = [budget * weight / sum(weights) for weight in weights]
    shares = [int(share) for share in exact]
    for index in sorted(range(len(exact)), key=lambda i: shares[i] - exact[i])[: budget - sum(shares)]:
        shares[index] += 1
    return shares


class SaguaroDrafter(PersistentTreeDrafter):
    """The tree is the paper's speculation cache: an outcome is a path from the root, with its draft beneath it."""

    def __init__(self, expander: Expander, fast: Expander, options: Options, sampler: DraftSampler) -> None:
        """`fast` drafts after a cache miss, when the fallback is not to wait for `expander`."""
        ranks = max(FanOutModel.ranks_needed, 2 + 2 * options.branches // (options.draft_length + 1))
        super().__init__(expander, ranks, sampler)
        self._fast, self._options, self._fan_out_model = fast, options, FanOutModel()
        # Each draft, and the length of the text before it.
        self._sent: dict[History, tuple[DraftChain, int]] = self.per_request()

    def draft(self, histories: list[History]) -> list[Tree]:
        fallback = self._options.fallback
        waits = fallback == "jit" or (fallback == "auto" and len(histories) <= _LARGEST_JIT_BATCH)
        hits = [self._look_up(history) for history in histories]
        chains = [DraftChain(h, self.root(h), min(self._options.draft_length, h.max_depth)) for h in histories]
        if waits:
            self.grow(chains)
        else:
            for chain in chains:
                next(self.extend_chain(chain), None)  # as far as the chain goes without a forward pass
                if not chain.nodes:
                    self._draft_fast(chain)
        trees = [self._sampler.to_tree(chain.start, chain.nodes) for chain in chains]
        for chain, tree, hit in zip(chains, trees, hits, strict=True):
            self._sent[chain.history] = chain, len(chain.history.tokens)
            tree.counts.update(cache_lookups=int(hit is not None), cache_hits=int(bool(hit)))
        return trees

    def prepare(self, request_ids: list[int]) -> None:
        sent = [self._sent[history][0] for id in request_ids if (history := self._histories.get(id)) in self._sent]
        paths = {chain.history: [chain.start, *chain.nodes][: chain.history.max_depth - 1] for chain in sent}
        paths = {history: nodes for history, nodes in paths.items() if history.max_depth > 1}
        self.expand_nodes(paths)
        branches = []
        for history, nodes in paths.items():
            for node, token, prob in self._likely_outcomes(nodes):
                first = node.children.get(token) or node.add(token, prob)
                length = min(self._options.draft_length, history.max_depth - first.depth)
                branches.append(DraftChain(history, first, length))
        self.grow(branches)

    def add_child(self, chain: DraftChain) -> None:
        options, tip, history = self._options, chain.tip, chain.history
        sampling = history.sampler.metadata(history.tokens, tip.path) if self._sampler.samples else None
        if not sampling or not sampling.temperature:
            super().add_child(chain)
            return
        probs = tip.next_token_probs
        assert probs
        # Damping the tokens that will be cached, and the one that may be drafted, moves the residual onto them.
        damped = self._fan_out(options.draft_length)[len(chain.nodes)] + 1
        # Which outcomes are prepared depends on the chain that was sent, so a branch must not reuse its noise.
        key = derive_key(sampling.noise_key, hash((*history.output_tokens, *tip.path)))
        token, proposal = sample_draft_token(probs, replace(sampling, noise_key=key), damped, options.sampler_x)
        tip.add(token, probs[token]).proposal_probs = proposal

    def forget(self, history: History, finished: bool) -> None:
        self._fast.forget(history, finished)
        super().forget(history, finished)

    def _look_up(self, history: History) -> bool | None:
        """Whether the last verification's outcome was prepared. None if there was none, or no draft is wanted."""
        chain, length = self._sent.pop(history, (None, 0))
        if not chain or not history.max_depth or length == len(history.tokens):
            return None
        accepted, token = len(history.tokens) - length - 1, history.tokens[-1]
        if accepted > len(chain.nodes):  # a grammar lengthened the draft
            return False
        last, drafted = [chain.start, *chain.nodes][accepted], chain.nodes[accepted : accepted + 1]
        others = [other for other in last.next_token_probs or () if all(other != node.token for node in drafted)]
        self._fan_out_model.observe(accepted, len(chain.nodes), others.index(token) if token in others else None)
        return token in last.children

    def _likely_outcomes(self, path: list[Node]) -> list[_Outcome]:
        """Chooses the outcomes to prepare along the sent path. A drafted token cannot also be the correction."""
        candidates = []
        for node, drafted in zip(path, [*(child.token for child in path[1:]), None], strict=True):
            probs = node.next_token_probs or {}
            candidates.append([(node, token, prob) for token, prob in probs.items() if token != drafted])
        if self._options.fan_out == "confidence":  # each node's best comes first, as a drafter can be right yet unsure
            tiers = ((rank > 0, outcome) for outcomes in candidates for rank, outcome in enumerate(outcomes))
            ranked = sorted(tiers, key=lambda pair: (pair[0], -pair[1][0].value * pair[1][2]))
            return [outcome for _, outcome in ranked[: self._options.branches]]
        shares = zip(candidates, self._fan_out(len(path) - 1), strict=True)
        return [outcome for outcomes, share in shares for outcome in outcomes[:share]]

    def _fan_out(self, drafted: int) -> list[int]:
        if self._options.fan_out == "uniform":
            return apportion([1.0] * (drafted + 1), self._options.branches)
        return self._fan_out_model.geometric(drafted, self._options.branches)

    def _draft_fast(self, chain: DraftChain) -> None:
        while len(chain.nodes) < chain.length:
            if not (probs := self._fast.expand({chain.history: [chain.tip]}, 1)[chain.tip]):
                break
            chain.nodes += chain.tip.add_path(probs)


def drafter(options: Options, context: DrafterContext) -> SaguaroDrafter:
    fallback = DrafterAsExpander(borrow_drafter("prompt-lookup", context))
    return SaguaroDrafter(options.expander(context), fallback, options, context.draft_sampler)


register_speculative(
    name="saguaro",
    aliases=("ssd",),
    summary="While the target verifies, the drafter prepares the next draft for each of the likeliest outcomes.",
    paper="Kumar et al., Speculative Speculative Decoding",
    deviations="The branch that is hit keeps its KV cache, so no forward pass rebuilds it. Outcomes are ranked under "
    "the shared noise. The fast fallback copies an n-gram, whereas the authors send random tokens. The default "
    "fan-out, `confidence`, is not in the paper, and hits more often than the paper's geometric fan-out.",
    options=Options,
    drafter=drafter,
    loop=lambda options, context: SequentialLoop(context, drafter_prepares=True),
    requires=Options.requirements,
)
