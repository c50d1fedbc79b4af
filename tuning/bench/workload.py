"""How requests arrive: a fixed number in flight, at random at a given rate, or as a log says.

What every contender is given: the same prompts, settings and load.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal, Self

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.engine.client import Job
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from outrider.platform.prompts import Prompt
from outrider.platform.sampling.params import SamplingParams
from outrider.platform.settings.schema import Checked, option

_MAX_DURATION_S = 86_400  # from the first arrival to the last


@dataclass(frozen=True)
class LoadPattern(Checked):
    concurrency: int | None = option(None, "Requests in flight; with arrival times, the most", low=1, high=4096)
    rate: float | None = option(None, "Requests a second, at Poisson times", low=0.001, high=100_000)
    arrivals: Literal["logged"] | None = None  # with `rate` too, the log's rhythm is kept and its pace changed

    @property
    def is_open_loop(self) -> bool:
        """Whether a request arrives at its own time, and not when another leaves."""
        return bool(self.rate or self.arrivals)

    @property
    def is_serial(self) -> bool:
        return not self.is_open_loop and self.max_concurrency == 1

    @property
    def max_concurrency(self) -> int:
        """At the most."""
        return self.concurrency or (DecoderConfig.max_batch if self.is_open_loop else 1)

    def arrival_times(self, prompts: Sequence[Prompt]) -> list[float] | None:
        """The second at which each request arrives, if the load is open."""
        if self.arrivals:
            times = logged_arrival_times(prompts)
            pace = (len(times) - 1) / max(times) / self.rate if self.rate and max(times) else 1
            times = [time * pace for time in times]
        elif self.rate:
            gaps = random.Random(0)
            times = list(accumulate((gaps.expovariate(self.rate) for _ in prompts[1:]), initial=0.0))
        else:
            return None
        if max(times) > _MAX_DURATION_S:
            raise InputError(f"These requests would arrive over {max(times) / 3600:.0f} hours. Give a higher rate.")
        return times

    def attributed_seconds(self, stays: Sequence[tuple[float, float, int]]) -> list[float]:
        """The seconds to set against each request's tokens, given when it arrived and left, and how many it has.

        Under an open load the run lasts as long as the arrivals do, whatever the method, so each has its own wait.
        """
        if self.is_open_loop or self.is_serial or not stays:
            return [left - arrived for arrived, left, _ in stays]
        arrivals, departures, counts = zip(*stays, strict=True)
        per_token = (max(departures) - min(arrivals)) / max(1, sum(counts))
        return [count * per_token for count in counts]

    def __str__(self) -> str:
        if not self.is_open_loop:
            return "one request at a time" if self.is_serial else f"{self.concurrency} requests at once"
        parts = [self.arrivals and "the logged arrival times", self.rate and f"{self.rate:g} requests a second"]
        return ", at ".join(part for part in parts if part)


ONE_AT_A_TIME = LoadPattern()


def logged_arrival_times(prompts: Sequence[Prompt]) -> list[float]:
    if untimed := next((prompt for prompt in prompts if prompt.arrival is None), None):
        raise InputError(f"{untimed.where}: there is no arrival time. Add a timestamp to every row, or give a rate.")
    times = [prompt.arrival or 0.0 for prompt in prompts]
    first = min(times)
    return [time - first for time in times]


@dataclass(frozen=True)
class Workload:
    prompts: Sequence[Prompt]
    jobs: Sequence[Job]  # one for each prompt
    params: SamplingParams  # of rows that have none of their own
    load: LoadPattern = ONE_AT_A_TIME
    raw: bool = False
    include_prefill: bool = False  # whether a lone reply's prefill is timed too, as it must be beside a guided method's
    skipped_rows: int = 0  # the bad rows of the prompt file

    @classmethod
    def build(
        cls,
        decoder: Decoder,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        load: LoadPattern = ONE_AT_A_TIME,
        raw: bool = False,
        skipped_rows: int = 0,
    ) -> Self:
        """Refuses prompts that the model cannot take, or that lack the arrival times which the load asks for."""
        params = comparable_params(params)
        load.arrival_times(prompts)
        jobs = [decoder.make_job(prompt, params, raw) for prompt in prompts]
        return cls(prompts, jobs, params, load, raw, skipped_rows=skipped_rows)

    def __len__(self) -> int:
        return len(self.jobs)

    def __getitem__(self, part: slice) -> Self:
        return replace(self, prompts=self.prompts[part], jobs=self.jobs[part])


def comparable_params(params: SamplingParams) -> SamplingParams:
    """Replies can be compared only under one seed."""
    if params.n > 1:
        raise InputError("A comparison takes one sample of each prompt. Leave n at 1.")
    if not params.speculate:
        raise InputError("With speculate: false every method would be plain. Leave it out.", key=("speculate",))
    if params.trace:
        raise InputError("trace streams a canvas, and a comparison has no use for it. Leave it out.", key=("trace",))
    return params if params.seed is not None else replace(params, seed=0)
