"""A trained head for outrider. Row i of `states` is the target's final state from which it drew `tokens[i]`."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from outrider.parts import Target, head


@head("my-head")
class Head(nn.Module):
    """Guesses the target's next state from its last one and the token that it drew."""

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target, width = target, target.width
        self.state_norm, self.token_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.mix = nn.Sequential(nn.Linear(2 * width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width))

    def forward(self, states: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's next state, which comes back for the next level of the draft, and its logits."""
        states = self.mix(torch.cat((self.state_norm(states), self.token_norm(self.target.embed(tokens))), dim=1))
        return states, self.target.logits(states)

    def loss(self, states: Tensor, tokens: Tensor) -> Tensor:
        """The mean over one reply, which has at least two tokens."""
        guessed, logits = self(states[:-1], tokens[:-1])
        return cross_entropy(logits, self.target.logits(states[1:]).softmax(1)) + (guessed - states[1:]).abs().mean()
