"""A private Ray that stays out of a server's way.

The kernels use every core and meet at barriers, so whatever wakes on one core stalls them all.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from ray._private import services

from outrider.actors import overrides
from outrider.actors.ray import session

_PERIODS = {
    "RAY_event_stats": "0",
    "RAY_memory_monitor_refresh_ms": "1000",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "5000",
    "RAY_object_manager_timer_freq_ms": "1000",
    "RAY_kill_idle_workers_interval_ms": "2000",
    "RAY_DASHBOARD_AGENT_CHECK_PARENT_INTERVAL_S": "2",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "1",
}


@contextmanager
def low_overhead_ray(**variables: str) -> Iterator[None]:
    """Its processes have `variables` too. A user's own values win."""
    unset = overrides.unset_among(_PERIODS | variables)
    # A signal to our process group must not end Ray before replies finish. On Linux it dies with us regardless.
    apart = partial(services.ConsolePopen, start_new_session=sys.platform == "linux")
    with overrides.environment(**unset), overrides.attribute(services, "ConsolePopen", apart):
        session.acquire()
    try:
        yield
    finally:
        session.release()
