import pytest

from outrider.pipelines.registry.method import find_method

# One of each schedule and of each way to draft. Every other method is made of their parts, and takes test_brief.py.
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
