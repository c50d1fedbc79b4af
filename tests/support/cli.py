"""Fixtures for running the command line in the test's own process."""

import json
import sys

import pytest

from outrider.cli import main


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command in this process, and returns its exit code, output and error output."""

    def run(*arguments, terminal=True):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["outrider", *map(str, arguments)])
        monkeypatch.setattr(sys.stdin, "isatty", lambda: terminal, raising=False)
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def prompts(tmp_path):
    rows = [{"id": f"p{i}", "category": "ab"[i % 2], "prompt": "one two three " * (i + 1)} for i in range(4)]
    path = tmp_path / "prompts.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    return path
