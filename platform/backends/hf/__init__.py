"""The transformers back end, which runs the models that have no native architecture. Start at `causal_lm.py`."""

from outrider.platform.core.capabilities import Capability

CAPABILITIES: set[Capability] = set()
