from pathlib import Path

import pytest
from huggingface_hub import constants

from tests.released.storage import RELEASES, fill_hub_cache, restore
from tests.support.plugins import forget  # noqa: F401 (it runs each test in tmp_path, and unloads plug-ins after it)


@pytest.fixture(scope="session")
def hub_caches(tmp_path_factory) -> dict[Path, Path]:
    caches = {}
    for release in RELEASES:
        restore(release, folder := tmp_path_factory.mktemp("released"))
        fill_hub_cache(folder, folder / "hub")
        caches[release] = folder / "hub"
    return caches


@pytest.fixture
def restored(hub_caches, tmp_path, monkeypatch):
    """restored(release, *results) makes the current folder the one in which a user ran that release."""

    def restore_here(release: Path, *results: str) -> None:
        restore(release, tmp_path.resolve(), results)
        monkeypatch.setenv("HF_HUB_CACHE", str(hub_caches[release]))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub_caches[release]))

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    return restore_here
