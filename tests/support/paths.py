"""The repository's root, and the public data sets that tests may read if they are there."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
SHARED_DATA = ROOT.parent / "shared" / "data"
