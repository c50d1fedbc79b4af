"""Models that stand in for real ones: a replay of recorded outputs, a simulated latency, and an exact denoiser."""
