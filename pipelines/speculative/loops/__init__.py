"""Decode loops for causal models: sequential, overlapped and pipelined, with the pieces that they share."""
