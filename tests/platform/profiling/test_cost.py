"""A stored cost curve is used while it can be trusted, and is otherwise timed again."""

import json
from types import SimpleNamespace

import pytest
import torch

from outrider.platform.profiling import cost

KEY = cost.CostKey("a machine", "a model")


class Machine:
    """Its passes take a stated time, on a clock that it keeps. Other work multiplies that time by `load`."""

    def __init__(self, monkeypatch):
        self.pass_s, self.load, self.wall, self.cpu, self.passes = 0.01, 1, 0.0, 0.0, 0
        clocks = {"perf_counter": lambda: self.wall, "time": lambda: self.wall, "thread_time": lambda: self.cpu}
        monkeypatch.setattr(cost, "time", SimpleNamespace(**clocks))
        self.stated_cost, self.description, self.weight_bytes, self.slot_bytes = None, "a model", 1, 1
        self.capacity = self.window = 2048

    def run(self, segments):
        self.wall += self.pass_s * self.load
        self.cpu += self.pass_s
        self.passes += 1

    def export(self, slots):
        return torch.zeros(1, 1)

    def restart(self, key=KEY):
        """The time for one row that a new process plans with, and whether it timed the whole curve."""
        cost._trusted.clear()
        self.passes = 0
        model = SimpleNamespace(**vars(self) | {"run": self.run, "export": self.export, "load": lambda *_: None})
        return round(cost.cached_cost_table(model, key)(1), 6), self.passes > 20


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path))
    return Machine(monkeypatch)


def test_a_good_curve_outlasts_noise_and_a_busy_spell(machine):
    assert machine.restart() == (0.01, True)
    machine.pass_s = 0.012
    assert machine.restart() == (0.01, False)
    machine.load = 5
    assert machine.restart() == (0.01, False)


@pytest.mark.parametrize("load", [1.4, 4])
def test_a_curve_from_a_busy_machine_lasts_until_the_machine_is_quiet(machine, load):
    machine.load, slow = load, round(0.01 * load, 6)
    assert [machine.restart(), machine.restart()] == [(slow, True), (slow, False)]
    machine.load = 1
    assert [machine.restart(), machine.restart()] == [(0.01, True), (0.01, False)]


@pytest.mark.parametrize("pass_s", [0.004, 0.03])
def test_a_curve_that_no_longer_fits_is_timed_again(machine, pass_s):
    machine.restart()
    machine.pass_s = pass_s
    assert machine.restart() == (pass_s, True)


def test_an_old_curve_or_another_models_is_not_used(machine):
    machine.restart()
    assert machine.restart(KEY._replace(model="other weights"))[1]
    machine.wall += 31 * 86400
    assert machine.restart()[1]


@pytest.mark.parametrize(
    "damage",
    [
        {"widths": [], "seconds": []},
        {"widths": [0], "seconds": [1]},
        {"widths": [8, 1], "seconds": [1, 1]},
        {"widths": [1, 10**12], "seconds": [1, 1]},
        *({"seconds": [value] * 13} for value in (0, -1, float("nan"), float("inf"), "1", None, 1e-300)),
        {"seconds": [0.01]},
        {"per_key": -1},
        {"per_pair": float("nan")},
        {"other": 1},
    ],
    ids=lambda damage: str(damage)[:24],
)
def test_a_curve_with_bad_values_is_timed_again(machine, tmp_path, damage):
    machine.restart()
    [path] = tmp_path.glob("curves/*")
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored | {"curve": stored["curve"] | damage}))
    assert machine.restart() == (0.01, True)
