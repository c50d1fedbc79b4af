"""Measuring decoders: bench, verify, sweeps and tracking."""
