"""The autoscaling policy. It reads the engines' own counts, since requests do not pass through Serve's handles.

Serve copies this module into its controller, so it imports nothing of outrider's.
"""

from typing import Any

METRIC = "sequences"


def autoscale_by_sequences(context: Any) -> tuple[float, dict[str, Any]]:
    """The number of replicas that the load needs. Serve then applies the bounds and the delays."""
    counts = (context.aggregated_metrics or {}).get(METRIC)
    if not counts:
        return context.target_num_replicas, {}
    return sum(counts.values()) / context.config.target_ongoing_requests, {}
