"""A plug-in that uses what the plug-in guide of 0.1.0 describes and the templates of `outrider new` do not use."""

from dataclasses import dataclass

import numpy as np
import torch

from outrider.parts import (
    Confidence,
    Drafter,
    EarlyStop,
    Needs,
    Pause,
    PerTenant,
    RewardOptions,
    Tree,
    diffusion,
    drafter,
    option,
    rule,
    search,
    shape,
)


@drafter("observing-drafter", paper="None")
class ObservingDrafter(Drafter):
    """Repeats the last two tokens, and counts what it sees of the target."""

    def __init__(self, options, target):
        super().__init__()
        self.target, self.needs = target, Needs(anchors=[target.layers], whole_prompt=False, attention=1)
        self.finished, self.counts = PerTenant(list), {}

    def observe(self, history, sync):
        if not sync.states:
            return
        layer, start, rows = sync.states[-1]
        assert (layer, start + len(rows)) == (self.target.layers, len(history.tokens) - 1)
        assert self.target.embed(torch.tensor([0])).shape == (1, self.target.width)
        [logits] = self.target.logits(self.target.normed(torch.tensor(rows[-1:])))
        assert len(logits) == self.target.vocabulary
        self.counts = {
            "wrong_states": int(logits.argmax() != history.tokens[-1]),
            "attention_seen": int(sync.attention is not None),
            "earlier_replies": len(self.finished[history]),
        }

    def draft(self, histories):
        return [Tree(history.tokens[-2:], [0, 1], counts=self.counts) for history in histories]

    def forget(self, history, finished):
        self.finished[history].append(finished)


@shape("one-level", choices=2)
def one_level(options, root, history):
    """The draft model's likeliest tokens."""
    yield [root]
    nodes = list(root.children.values())
    history.counts["sound_nodes"] += sum(
        node.parent is root and node.depth == 1 and 0 < node.value <= node.chance and node.token >= 0 for node in nodes
    )
    return nodes[: history.max_nodes] if history.max_depth else []


@rule("first-token-rejection", exactness="same-distribution")
def reject_first_token(options, tree, verified):
    """Rejection sampling of the chain's first token."""
    tree.count("calls")
    target = verified.target(0)
    if not tree.tokens:
        return [0], verified.dice.pick(target)
    token, odds = tree.tokens[0], verified.odds(1)
    if verified.dice.flip(min(1, target[token] / odds[token])):
        return [0, 1], verified.dice.pick(verified.target(1))
    residual = target.copy()
    residual[list(odds)] -= list(odds.values())
    return [0], verified.dice.pick(np.maximum(residual, 0))


@diffusion("rightmost")
class Rightmost(Confidence):
    """Ranks later masks first."""

    def __call__(self, canvas, proposals):
        arrays = (proposals.tokens, proposals.probability, proposals.margin, proposals.gap, proposals.entropy)
        assert {len(array) for array in arrays} == {len(proposals.positions)}
        assert len(canvas.masked) == len(canvas.tokens)
        return proposals.positions.astype(float)


@diffusion("stop-early")
class StopEarly(EarlyStop):
    """Fills every mask once few are left."""

    masks_left: int = option(14, "The most masks that are filled at once", low=1, search=[8, 14])

    def __call__(self, canvas, proposals):
        return len(proposals.positions) <= self.masks_left


@dataclass(frozen=True)
class Options(RewardOptions):
    n: int = option(2, "Candidates for each line", low=1)


@search("best-line", Options)
def best_line(work, options):
    """Keeps the best scored of several lines."""
    path = work.root
    while not path.finish:
        lines = yield from work.extend([path] * options.n, Pause(marks=("\n",), max_tokens=4))
        yield from work.score(lines)
        assert all(line.text.startswith(path.text) for line in lines)
        work.stats.count("lines")
        path = lines[0]
    return path
