"""Diffusion decoding: one decode loop, and the six kinds of part that a method chooses for it."""
