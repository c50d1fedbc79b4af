"""Calibrations: kinds of `outrider train` that search for settings on the target's replies, and fit no weights.

Each calibration is a module with three names. `Options` is its options. `check` refuses bad input before any text is
generated. `choose` returns the decoder settings that it found, and their metrics on held-out texts.
"""
