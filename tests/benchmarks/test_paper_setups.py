"""The recordings that `benchmarks/paper_setups.py` fits to a paper's acceptance rate."""

import importlib

import pytest

from tests.support.paths import ROOT


@pytest.mark.parametrize("drafted", [[7, 8, 9], [8, 7, 9]], ids=["never wrong", "never right"])
def test_any_recorded_drafter_can_be_given_an_acceptance_rate(monkeypatch, drafted):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    target, draft = ({row: (tokens, [0.7, 0.2, 0.1]) for row in range(20)} for tokens in ([7, 8, 9], drafted))
    fitted = importlib.import_module("paper_setups").with_acceptance({"target": target, "draft": draft}, 0.8)
    assert sorted(tokens.index(7) for tokens, _ in fitted["draft"].values()) == [0] * 16 + [1] * 4
