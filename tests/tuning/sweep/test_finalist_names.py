"""The names of a sweep's finalists."""

from outrider.tuning.method_config import MethodConfig
from outrider.tuning.sweep.finalist_names import with_descriptive_names, with_qualifier


def test_a_name_has_the_values_that_set_its_finalist_apart():
    int8 = {"quantization": {"target": "int8"}, "prefill_chunk": 64}
    finalists = {
        "plain": MethodConfig("plain"),
        "speculative": MethodConfig("speculative", {"draft_length": 6}),
        "speculative (second)": MethodConfig("speculative", {"draft_length": 6}, settings={"draft": "acme/tiny"}),
        "speculative (current)": MethodConfig("speculative"),
        "prompt-lookup": MethodConfig("prompt-lookup", {"draft_length": 3}),
        "auto": MethodConfig("auto", settings=int8),
    }
    named = with_descriptive_names(finalists)
    assert list(named.values()) == list(finalists.values())
    assert list(named) == [
        "plain",
        "speculative (draft=default, draft_length=6)",
        "speculative (draft=tiny)",
        "speculative (current)",
        "prompt-lookup",
        "auto (int8 target)",
    ]


def test_a_qualifier_joins_those_that_a_name_has():
    assert with_qualifier("auto", "trained drafter") == "auto (trained drafter)"
    assert with_qualifier("auto (int8 target)", "trained drafter") == "auto (int8 target, trained drafter)"
