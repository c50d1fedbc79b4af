"""Whitening: a fixed change of basis, under which every direction of a hidden state learns at about the same pace.

A residual stream grows a hundredfold with depth, and a few of its channels are far larger than the rest.
"""

import torch
from torch import Tensor


def whitener(rows: Tensor, damping: float) -> Tensor:
    """`rows @ whitener` has unit size and little correlation. Damping keeps faint directions from being blown up."""
    sizes = rows.square().mean(0).sqrt()
    sizes = sizes.maximum(0.1 * sizes.mean()).clamp(min=1e-6)  # a channel may be quiet only in this sample
    values, vectors = torch.linalg.eigh((rows / sizes).T.double() @ (rows / sizes).double() / len(rows))
    gains = (values + damping * values.median().clamp(min=0.01)).rsqrt()
    gains /= (values * gains.square()).mean().sqrt()
    return ((vectors * gains) @ vectors.T).float() / sizes[:, None]


def regression(inputs: Tensor, outputs: Tensor) -> Tensor:
    """The ridge-regression matrix that maps whitened inputs to their outputs."""
    return torch.linalg.solve(inputs.T @ inputs + 0.01 * torch.eye(inputs.shape[1]), inputs.T @ outputs)
