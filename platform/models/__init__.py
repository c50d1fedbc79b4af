"""Models as lists of operations: the architectures, diffusion families, draft heads, predictors and reward models."""
