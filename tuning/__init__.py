"""Everything that measures or improves a decoder: bench, verify, sweeps, evaluation, training and their results."""
