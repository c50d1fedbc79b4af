"""The callback through which long-running work reports its progress."""

from collections.abc import Callable

ProgressCallback = Callable[[str, int, int], None]  # takes a description, the steps done and the total steps


def no_progress(description: str, done: int, total: int) -> None:
    pass
