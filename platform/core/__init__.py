"""The types that every layer shares: `Model`, `Segment` and `Readout`, the errors, the clock and atomic files."""
