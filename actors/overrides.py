"""Process-wide settings, changed for the length of a `with` block."""

import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def environment(**values: str | None) -> Iterator[None]:
    """Sets environment variables, and unsets those given as `None`."""
    before = {name: os.environ.get(name) for name in values}
    try:
        _assign(values)
        yield
    finally:
        _assign(before)


def unset_among(defaults: Mapping[str, str]) -> dict[str, str]:
    """The defaults for the variables that the user has not set."""
    return {name: value for name, value in defaults.items() if name not in os.environ}


def _assign(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def attribute(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    try:
        setattr(owner, name, value)
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def gc_paused() -> Iterator[None]:
    """For importing large libraries. Their objects last as long as the process, so the collector never walks them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
