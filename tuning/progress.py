from collections.abc import Callable

ProgressCallback = Callable[[str, int, int], None]  # what is running, steps done, steps in all


def no_progress(doing: str, done: int, total: int) -> None:
    pass
