"""Calibrations: kinds of `outrider train` that search for settings on the target's replies, and fit no weights."""
