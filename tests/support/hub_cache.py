"""A hub cache with two models, for tests of revisions."""

import shutil

import pytest
from huggingface_hub import constants

PINNED, LATEST = "a" * 40, "b" * 40


@pytest.fixture
def cached(tiny, tmp_path, monkeypatch):
    """Two hub models in the cache. Each works at the tag v1, and fails to open at its latest commit."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for name, folder in {"big": tiny(), "small": tiny(blur=0.03)}.items():
        repository = tmp_path / "hub" / f"models--org--{name}"
        shutil.copytree(folder, repository / "snapshots" / PINNED)
        files = {"refs/v1": PINNED, "refs/main": LATEST, f"snapshots/{LATEST}/config.json": "{"}
        for file, text in files.items():
            (repository / file).parent.mkdir(exist_ok=True)
            (repository / file).write_text(text)
    return {"model": "org/big", "revision": "v1", "draft": "org/small", "draft_revision": PINNED}
