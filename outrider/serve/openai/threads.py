"""Keeps a request's work off the event loop, where it would stall every stream, and ends it when the client leaves."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.types import Receive

from outrider.platform.core.cancellation import cancelled_by

T = TypeVar("T")

# Thread pools, by the minimum size of their requests. Large requests run one at a time, which bounds their memory and
# their share of the GIL, and no request waits behind a much larger one.
_POOLS = {
    1 << 20: ThreadPoolExecutor(1, "outrider-huge-request"),
    1 << 16: ThreadPoolExecutor(1, "outrider-large-request"),
    0: ThreadPoolExecutor(4, "outrider-request"),
}


async def run_in_thread(work: Callable[[], T], size: int = 0) -> T:
    """Runs `work` in the pool for a request of `size` bytes. Cancelling stops the work at its next check."""
    cancelled = threading.Event()

    def run() -> T:
        with cancelled_by(cancelled):
            return work()

    pool = next(pool for least, pool in _POOLS.items() if size >= least)
    try:
        return await asyncio.get_running_loop().run_in_executor(pool, run)
    finally:
        cancelled.set()


async def while_connected(work: Awaitable[T], receive: Receive) -> T | None:
    """Cancels the work if the client disconnects, and then returns None. The body must have been received."""
    working, listening = asyncio.ensure_future(work), asyncio.create_task(_disconnect(receive))
    try:
        await asyncio.wait((working, listening), return_when=asyncio.FIRST_COMPLETED)
    finally:
        listening.cancel()
        working.cancel()
        await asyncio.wait((working, listening))
    return None if working.cancelled() else working.result()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
