"""A draft head for outrider. Row i of `states` is the final hidden state from which the target sampled `tokens[i]`."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from outrider.parts import Target, head


@head("my-method")
class Head(nn.Module):
    """Predicts the target's next hidden state from the last one and the token that was sampled."""

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target, width = target, target.width
        self.state_norm, self.token_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.mix = nn.Sequential(nn.Linear(2 * width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width))

    def forward(self, states: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each row's next state and logits. That state is the input at the next level of the draft."""
        states = self.mix(torch.cat((self.state_norm(states), self.token_norm(self.target.embed(tokens))), dim=1))
        return states, self.target.logits(states)

    def loss(self, states: Tensor, tokens: Tensor) -> Tensor:
        """The mean loss over one reply, which has at least two tokens."""
        predicted, logits = self(states[:-1], tokens[:-1])
        return cross_entropy(logits, self.target.logits(states[1:]).softmax(1)) + (predicted - states[1:]).abs().mean()
