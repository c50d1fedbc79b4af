"""Acceptance rules, which decide what part of a verified draft is kept."""
