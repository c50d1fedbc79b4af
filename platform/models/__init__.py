"""Checkpoints, and the architectures that outrider runs natively."""
