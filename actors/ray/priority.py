"""The scheduling priority of actors, which should be that of the program that started them."""

import logging
import os
from concurrent.futures import Future
from functools import cache
from typing import Any

log = logging.getLogger(__name__)

# Ray adds this to each worker's niceness. At the default of 15, an actor beside a busy process gets 3% of their core.
# A worker reads the variable itself, so it can be set for a whole node or in one actor's `runtime_env`.
INHERITED_PRIORITY = {"RAY_worker_niceness": "0"}


def warn_if_lower(actor: Any) -> None:
    """Logs a warning, once in this process, if `actor` turns out to run at a lower priority than this thread."""
    own = os.nice(0)

    def compare(niceness: Future[int]) -> None:
        if not niceness.exception() and niceness.result() > own:
            _warn_once()

    actor.niceness.remote().future().add_done_callback(compare)


@cache
def _warn_once() -> None:
    log.warning(
        "This Ray cluster runs outrider's actors at a lower priority than this program, so they will be slow on a busy "
        "node. Start its nodes without `nice`, and without `worker_niceness` in their system config."
    )
