"""Output addresses, and a full disk."""

import resource
import sys
from contextlib import contextmanager
from unittest.mock import patch

import pytest


@pytest.fixture(params=["local", "s3"])
def address(request, tmp_path):
    return request.getfixturevalue("s3").address("my runs/a") if request.param == "s3" else str(tmp_path / "out")


@contextmanager
def file_size_limit(size):
    """Writes past this size in a file fail part-way, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with patch.object(sys, "dont_write_bytecode", True):  # an import would leave a truncated .pyc behind
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
