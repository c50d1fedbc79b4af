"""Scores a reply against a reference: final answers, formulas, and functions that the user supplies."""
