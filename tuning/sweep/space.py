"""Where a sweep looks: each method's declared ranges, with the sweep file's overrides."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import BaseTrial

from outrider.pipelines.registry.method import Method, find_method
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError, under_setting, unknown_name_error
from outrider.platform.settings.schema import read_value
from outrider.tuning.method_config import MethodConfig

DEVICES = "devices"  # which is searched like an option of every method

Distribution = CategoricalDistribution | IntDistribution | FloatDistribution
SearchSpace = dict[str, dict[str, Distribution]]  # by method, then by option


class _JsonChoice(str):
    """A list or a mapping as JSON, since Optuna's choices are scalars."""


def search_space(methods: Sequence[Method], overrides: Mapping[str, Any]) -> SearchSpace:
    """An override is keyed by an option, for every method that has it, or by a method and then an option."""
    names = {alias: method.name for method in methods for alias in method.aliases}
    overrides = {names.get(key, key): given for key, given in overrides.items()}
    fixed = {method.name: _fixed_for(method, overrides) for method in methods}  # a part that they choose brings options
    declared = {method.name: method.describe_options(fixed[method.name]) for method in methods}
    ranges = {name: {key: o["search"] for key, o in own.items() if o["search"]} for name, own in declared.items()}
    keys = {name: {*own, DEVICES} for name, own in declared.items()}
    for key, given in sorted(overrides.items(), key=lambda item: item[0] in keys):  # a method's own come last
        if key in keys:
            if not isinstance(given, Mapping):
                problem = f"space.{key} must map options to their ranges, as in {{draft_length: [2, 4]}}."
                raise InputError(problem, key=("space", key))
            if stray := given.keys() - keys[key]:
                raise unknown_name_error(f"{key} option", min(stray, key=str), keys[key])
            ranges[key] |= given
        elif owners := [name for name, own in keys.items() if key in own]:
            for name in owners:
                ranges[name][key] = given
        else:
            raise unknown_name_error("option or method of this sweep", key, set(keys).union(*keys.values()))
    if any(DEVICES in own for own in ranges.values()):
        ranges = {name: {DEVICES: 1} | own for name, own in ranges.items()}
    kinds = {method.name: method.options_for(fixed[method.name]) for method in methods}
    return {
        name: {
            key: _distribution(DecoderConfig if key == DEVICES else kinds[name], key, given)
            for key, given in own.items()
        }
        for name, own in ranges.items()
    }


def fixed_values(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Those that leave nothing to choose."""
    listed = {key: given if isinstance(given, list) else [given] for key, given in overrides.items()}
    return {
        key: choices[0]
        for key, choices in listed.items()
        if len(choices) == 1 and not isinstance(overrides[key], Mapping | tuple)
    }


def suggest(trial: BaseTrial, space: SearchSpace) -> MethodConfig:
    method = trial.suggest_categorical("method", list(space))
    values: dict[str, Any] = {}
    for key, spread in space[method].items():
        name = f"{method}.{key}"
        match spread:
            case CategoricalDistribution():
                choice = trial.suggest_categorical(name, spread.choices)
                values[key] = _decode_choice(spread.choices[spread.choices.index(choice)])
            case IntDistribution():
                values[key] = trial.suggest_int(name, spread.low, spread.high)
            case FloatDistribution():
                values[key] = round(trial.suggest_float(name, spread.low, spread.high), 3)
    return _method_config(method, values)


def grid(space: SearchSpace) -> Iterator[dict[str, Any]]:
    """Every point, as a trial's parameters. Of a continuous range it has only the ends."""
    for method, own in space.items():
        for values in product(*map(_values, own.values())):
            yield {"method": method} | {f"{method}.{key}": value for key, value in zip(own, values, strict=True)}


def fixed_configs(space: SearchSpace) -> list[MethodConfig]:
    """Each method with the options that the sweep leaves no choice in, which is what can be checked beforehand."""
    return [_method_config(method, fixed_values(_choices(own))) for method, own in space.items()]


def default_params(method: str, space: SearchSpace) -> dict[str, Any]:
    """A method's defaults, where they lie inside the space, as a trial to start from. It has the most devices."""
    point, declared = {"method": method}, find_method(method).describe_options(fixed_values(_choices(space[method])))
    for key, spread in space[method].items():
        default = _values(spread)[-1] if key == DEVICES else declared[key]["default"]
        if _contains(spread, default):
            point[f"{method}.{key}"] = default
    return point


def device_choices(space: SearchSpace) -> list[Any]:
    return [_decode_choice(choice) for own in space.values() if DEVICES in own for choice in _values(own[DEVICES])]


def _method_config(method: str, values: Mapping[str, Any]) -> MethodConfig:
    declared = find_method(method).describe_options(values)  # a part that was not chosen takes its options with it
    return MethodConfig(method, {key: value for key, value in values.items() if key in declared}, values.get(DEVICES))


def _values(spread: Distribution) -> Sequence[Any]:
    if isinstance(spread, CategoricalDistribution):
        return spread.choices
    return range(spread.low, spread.high + 1) if isinstance(spread, IntDistribution) else (spread.low, spread.high)


def _choices(spreads: Mapping[str, Distribution]) -> dict[str, list[Any]]:
    listed = {key: own for key, own in spreads.items() if isinstance(own, CategoricalDistribution)}
    return {key: list(map(_decode_choice, own.choices)) for key, own in listed.items()}


def _decode_choice(choice: Any) -> Any:
    return json.loads(choice) if isinstance(choice, _JsonChoice) else choice


def _fixed_for(method: Method, overrides: Mapping[str, Any]) -> dict[str, Any]:
    own = overrides.get(method.name)
    return fixed_values({**overrides, **(own if isinstance(own, Mapping) else {})})


def _contains(spread: Distribution, value: Any) -> bool:
    if isinstance(spread, CategoricalDistribution):
        return value in spread.choices
    return value is not None and spread.low <= value <= spread.high


def _distribution(kind: type[Any], key: str, given: Any) -> Distribution:
    """A list is choices, {low, high} is a range, and anything else is fixed. So is a list that the option can take."""
    if isinstance(given, Mapping | list):
        with suppress(InputError):
            given = [read_value(kind, key, given)]
    if isinstance(given, Mapping):
        if given.keys() != {"low", "high"}:
            raise InputError(f"The range of {key} must have just low and high, as in {{low: 1, high: 8}}.", key=(key,))
        given = (given["low"], given["high"])
    try:
        values = [read_value(kind, key, value) for value in (given if isinstance(given, list | tuple) else [given])]
    except InputError as error:  # its line is the range's, whichever value is at fault
        raise InputError(str(error), key=(key,)) from None
    with under_setting(key):
        return _numeric_range(key, *values) if isinstance(given, tuple) else _categorical(key, values)


def _categorical(key: str, values: list[Any]) -> Distribution:
    if not values:
        raise InputError(f"The choices of {key} are empty.")
    packed = (_JsonChoice(json.dumps(value)) if isinstance(value, list | tuple | dict) else value for value in values)
    return CategoricalDistribution(list(dict.fromkeys(packed)))


def _numeric_range(key: str, low: Any, high: Any) -> Distribution:
    if not {type(low), type(high)} <= {int, float} or low > high:
        raise InputError(f"The range of {key} must run from a lower number to a higher one, not {low} to {high}.")
    return IntDistribution(low, high) if isinstance(low, int) else FloatDistribution(low, high)
