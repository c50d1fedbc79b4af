"""Replay: runs the real engine on a simulated clock, with recorded model outputs and profiled pass times."""
