"""Training a denoiser: a small one from scratch, or a causal model that is converted to block diffusion."""
