"""Imports large libraries in a server's processes without garbage collections."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """What the block imports lasts as long as the process, so the collector need never walk it."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
