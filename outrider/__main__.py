"""Runs the command line as `python -m outrider`."""

from outrider.cli import main

main()
