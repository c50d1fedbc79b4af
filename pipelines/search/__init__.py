"""Guided search: methods that generate candidate steps on ordinary engines, score them, and choose a reply."""
