"""Runs `outrider` in this process, through the entry point that the installed package declares."""

import io
import json
import re
import shlex
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from importlib.metadata import entry_points
from typing import NamedTuple
from unittest import mock


class Completed(NamedTuple):
    status: int
    stdout: str
    stderr: str


@cache
def _main():
    return entry_points(group="console_scripts")["outrider"].load()


def run(arguments: str) -> Completed:
    status, stdout, stderr = 0, io.StringIO(), io.StringIO()
    with (
        mock.patch("sys.argv", ["outrider", *shlex.split(arguments)]),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
    ):
        try:
            _main()()
        except SystemExit as exit:
            status = exit.code or 0
    return Completed(status, stdout.getvalue(), stderr.getvalue())


def output_of(arguments: str) -> str:
    """The standard output of a command that must succeed."""
    completed = run(arguments)
    assert completed.status == 0, f"outrider {arguments}\n{completed.stderr}"
    return completed.stdout


def replies_of(flags: str) -> list[dict]:
    """The replies of `generate`, without their times."""
    rows = map(json.loads, output_of(f"generate {flags} --threads 1 --json").splitlines())
    return [
        {"text": row["text"], "token_ids": row["token_ids"], "target_passes": row["stats"]["target_passes"]}
        for row in rows
    ]


def flags_of(command: str) -> set[str]:
    """The flags in a command's help."""
    with mock.patch.dict("os.environ", COLUMNS="200"):
        text = re.sub(r"\x1b\[[\d;]*m", "", output_of(f"{command} --help"))
    return set(re.findall(r"^\W{0,8}?(--[a-z][a-z-]*)", text, re.MULTILINE))
