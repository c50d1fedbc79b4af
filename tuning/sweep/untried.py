"""Finds the methods and the target weights that a sweep was asked to search, and that no trial has run."""

from collections.abc import Mapping, Sequence
from typing import Any

from outrider.tuning.results.schema import Trial
from outrider.tuning.sweep.finalist_names import settings_label
from outrider.tuning.sweep.space import WEIGHTS, SearchSpace, setting_choices


def untried_note(space: SearchSpace, trials: Sequence[Trial]) -> list[str]:
    """A sentence that names them, so that they are not taken to have lost. It is empty if all were tried."""
    methods, weights = {trial.method for trial in trials}, [_weights_of(trial.settings) for trial in trials]
    untried = [method for method in space if method not in methods]
    choices = map(_weights_of, filter(None, setting_choices(space, WEIGHTS)))
    untried += [settings_label(choice) for choice in choices if choice not in weights]
    if not untried:
        return []
    return [f"The search ended before it tried {', '.join(untried)}. More --minutes or --trials let it go on."]


def _weights_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The one setting that selects the target's weights, or nothing for the unchanged weights."""
    if "model" in settings:
        return {"model": settings["model"]}
    quantization = settings.get("quantization", {})
    return {"quantization": {"target": quantization["target"]}} if "target" in quantization else {}
