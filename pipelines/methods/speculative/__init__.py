"""Speculative decoding methods, grouped by the part that each paper contributes."""
