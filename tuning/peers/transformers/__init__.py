"""transformers' own `generate`: plain, with an assistant, and with prompt lookup.

On a CPU a short probe picks the dtypes and draft lengths. `OUTRIDER_TRANSFORMERS_DTYPE` (`float32` or
`bfloat16`) fixes the dtype, and so keeps only one copy of the weights in memory.
"""

from outrider.tuning.peers.base import Peer, Setting, candidates


def check() -> None:
    _dtypes()


def load(setting: Setting) -> Peer:
    from outrider.tuning.peers.transformers.peer import Transformers

    return Transformers(setting, _dtypes())


def _dtypes() -> list[str]:
    return candidates("OUTRIDER_TRANSFORMERS_DTYPE", ["bfloat16", "float32"])
