"""Joining a Ray cluster that someone else runs."""

import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError

from outrider.platform.core.errors import InputError

_CONNECT_TIMEOUT_S = 5


@contextmanager
def joined_cluster(address: str) -> Iterator[None]:
    try:
        _check_reachable(address)
        ray.init(address=address, logging_level=logging.CRITICAL)
    except (OSError, ValueError, RuntimeError, RayError) as error:
        raise InputError(
            f"Cannot join the Ray cluster at RAY_ADDRESS={address}: {str(error).rstrip('.')}. "
            "Correct the address, or unset it to use a private Ray on this machine."
        ) from error
    try:
        yield
    finally:
        ray.shutdown()  # only disconnects: the cluster's processes are not this one's


def _check_reachable(address: str) -> None:
    """Fail now where Ray would retry for minutes."""
    url = urlsplit(address if "://" in address else f"//{address}")
    if url.scheme in ("http", "https"):
        raise ValueError("that is a dashboard's address, and the head's HOST:PORT is needed")
    if url.port is not None:
        socket.create_connection((url.hostname, url.port), _CONNECT_TIMEOUT_S).close()
