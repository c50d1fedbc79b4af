import pytest

from outrider.pipelines.registry.method import find_method

# One method for each decode loop and each way to draft. The other methods reuse these parts, and get a shorter check.
THOROUGH = [
    find_method(name)
    for name in (
        *("plain", "auto", "speculative", "opt-tree", "prompt-lookup", "suffix-decoding", "token-recycling"),
        *("pearl", "saguaro", "specbranch", "spd"),
    )
]


@pytest.fixture(params=THOROUGH, ids=lambda method: method.name)
def method(request):
    return request.param


@pytest.fixture(params=[each for each in THOROUGH if each.draft_model != "unused"], ids=lambda method: method.name)
def model_method(request):
    return request.param
