"""A PostgreSQL server in a temporary folder, reachable only through a socket there."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest


@contextmanager
def postgres():
    found = shutil.which("pg_ctl") or next(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), None)
    if not found:
        pytest.skip("PostgreSQL is not installed")
    user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        if user:
            shutil.chown(folder, user)

        def control(*words):
            subprocess.run([found, "-D", f"{folder}/data", "-s", *words], check=True, user=user, cwd=folder)

        control("initdb", "-o", "-U postgres -A trust --no-sync")
        control("start", "-l", f"{folder}/log", "-o", f"-F -k {folder} -c listen_addresses=''")
        try:
            yield f"postgresql+psycopg://postgres@/postgres?host={folder}"
        finally:
            control("stop", "-m", "immediate")
