import pytest

from outrider.pipelines.diffusion.parts import PARTS
from outrider.pipelines.registry import method as registry
from outrider.pipelines.registry import plugins
from tests.support import decoders as rig


@pytest.fixture(autouse=True)
def forget(monkeypatch, tmp_path):
    """Each test has its own folder and no plug-in. Calling this leaves the process as one that never saw any."""
    registry.all_methods()
    before = [(each, dict(each)) for each in (registry._METHODS, *PARTS.values())]

    def reset():
        for each, entries in before:
            each.clear()
            each.update(entries)
        for state in (plugins._files, plugins._packages, plugins._errors, plugins._warned):
            state.clear()
        rig._loaded.cache_clear()

    monkeypatch.chdir(tmp_path)
    yield reset
    reset()
