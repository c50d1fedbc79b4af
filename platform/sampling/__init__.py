"""Sampling: a request's parameters, the noise and logit adjustments of each row, and grammars."""
