import os
from pathlib import Path

import pytest
from hypothesis import settings

from outrider.platform.backends.library import library
from outrider.tuning.tiny import tiny_checkpoint

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps cost curves out of the user's cache. The kernels are found first, so that they are not built again."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OUTRIDER_KERNELS", os.fspath(library().path))
        patch.setenv("OUTRIDER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(family="llama", seed=0, blur=0, dtype=float32, **config) is the folder of a random model, made once."""
    made = {}

    def make(family="llama", **settings):
        key = repr((family, sorted(settings.items())))
        if key not in made:
            made[key] = tiny_checkpoint(tmp_path_factory.mktemp(family), family, **settings)
        return made[key]

    return make
