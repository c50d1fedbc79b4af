"""How a comparison is divided into turns, and when it stops."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from outrider.tuning.bench.machine_load import MachineLoad
from outrider.tuning.bench.measure import RepeatedOutputs, WorkloadRunner, run_turns, warm_up
from outrider.tuning.bench.workload import Workload
from outrider.tuning.progress import ProgressCallback, no_progress

_WANTED_PAIRS = 8
_MAX_TURNS = 4  # in a repeat
_MIN_BATCHES_PER_TURN = 4  # under a concurrent load, so that the batch is full for most of a turn
_MAX_REPEATS = 6  # of an undecided comparison that has no deadline
_MAX_REPEATS_WITH_DEADLINE = 50

Outputs = dict[str, RepeatedOutputs]


@dataclass(frozen=True)
class Schedule:
    """The number of times that a comparison runs its workload."""

    repeats: int = 1
    until_decided: bool = False  # whether more repeats follow while the winner is unclear
    # A time of `time.monotonic`. No work starts that is expected to end after it, except the first turn.
    deadline: float | None = None
    one_turn: bool = False  # whether a turn is always the whole workload

    def prompts_per_turn(self, workload: Workload) -> int:
        """A workload with arrival times is one turn, since its queue carries over from each request to the next."""
        load = workload.load
        if load.is_open_loop or self.one_turn:
            return len(workload)
        fewest = 1 if load.is_serial else _MIN_BATCHES_PER_TURN * load.max_concurrency
        turns = min(_MAX_TURNS, math.ceil(_WANTED_PAIRS / self.repeats), len(workload) // fewest)
        return math.ceil(len(workload) / max(1, turns))

    def prompts_in_time(self, baseline: WorkloadRunner, workload: Workload, num_runners: int) -> int:
        """How many of the prompts fit before the deadline, if a repeat has to be one turn and so cannot stop early.

        This times the baseline on the shortest turn, and takes every runner to be as slow.
        """
        shortest = replace(self, one_turn=False).prompts_per_turn(workload)
        if self.deadline is None or not self.one_turn or shortest == len(workload):
            return len(workload)
        warm_up(baseline, workload)
        started = time.monotonic()
        baseline(workload[:shortest])
        seconds = num_runners * (time.monotonic() - started)
        fitting = (
            count
            for count in range(math.ceil(len(workload) / shortest), 1, -1)
            if not self._is_too_late(count * seconds)
        )
        return min(len(workload), shortest * next(fitting, 1))

    def run(
        self,
        runners: Mapping[str, WorkloadRunner],
        workload: Workload,
        is_decided: Callable[[Outputs, int], bool],
        machine: MachineLoad,
        progress: ProgressCallback = no_progress,
        order: Sequence[str] = (),
    ) -> tuple[Outputs, int]:
        """Returns the outputs, and the number of the last look at them. `is_decided` gets the same two values.

        A lower number allows a look a higher error rate. The number 1 is kept for a stop that the outputs did not
        cause, such as the deadline, so that a long comparison does not end with its weakest test.

        If the deadline comes during the first repeat, the outputs cover only the first prompts. `order` has the
        runners' names in the order of the first turn, if that is not the order of `runners`.
        """
        outputs: Outputs = {name: [] for name in runners}
        runners = {name: runners[name] for name in order or runners}
        turn, look = self.prompts_per_turn(workload), 1
        limit = _MAX_REPEATS if self.deadline is None else _MAX_REPEATS_WITH_DEADLINE
        for repeat in range(max(self.repeats, limit) if self.until_decided else self.repeats):
            started, done = time.monotonic(), 0
            turns = run_turns(runners, workload, turn, repeat, max(self.repeats, repeat + 1), progress)
            for runs in outputs.values():
                runs.append([])
            while done * turn < len(workload):
                if done and not repeat and self._is_too_late((time.monotonic() - started) / done):
                    return outputs, 1
                with machine.turn():
                    for name, results in next(turns).items():
                        outputs[name][-1] += results
                done += 1
            seconds = time.monotonic() - started
            if self.until_decided and repeat + 1 >= self.repeats and is_decided(outputs, look := look + 1):
                return outputs, look
            if self._is_too_late(seconds):
                break
        return outputs, 1

    def _is_too_late(self, seconds: float) -> bool:
        return self.deadline is not None and time.monotonic() + seconds > self.deadline
