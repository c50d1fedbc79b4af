"""What every contender is given: the same prompts, settings and load."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.mailroom import Job
from outrider.platform.errors import InputError
from outrider.platform.prompts import Prompt
from outrider.platform.sampling import SamplingParams
from outrider.tuning.load import ONE_AT_A_TIME, Load


@dataclass(frozen=True)
class Workload:
    prompts: Sequence[Prompt]
    jobs: Sequence[Job]  # one for each prompt
    params: SamplingParams  # of rows that have none of their own
    load: Load = ONE_AT_A_TIME
    raw: bool = False
    whole: bool = False  # whether a lone reply's prefill is timed too, as it must be beside a guided method's
    skipped_rows: int = 0  # the bad rows of the prompt file

    @classmethod
    def of(
        cls,
        decoder: Decoder,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        load: Load = ONE_AT_A_TIME,
        raw: bool = False,
        skipped_rows: int = 0,
    ) -> Self:
        """Refuses prompts that the model cannot take, or that lack the arrival times which the load asks for."""
        params = repeatable(params)
        load.due(prompts)
        jobs = [decoder.job(prompt, params, raw) for prompt in prompts]
        return cls(prompts, jobs, params, load, raw, skipped_rows=skipped_rows)

    def __len__(self) -> int:
        return len(self.jobs)

    def __getitem__(self, part: slice) -> Self:
        return replace(self, prompts=self.prompts[part], jobs=self.jobs[part])


def repeatable(params: SamplingParams) -> SamplingParams:
    """Replies can be compared only under one seed."""
    if params.n > 1:
        raise InputError("A comparison takes one sample of each prompt. Leave n at 1.")
    if not params.speculate:
        raise InputError("With speculate: false every method would be plain. Leave it out.", key=("speculate",))
    if params.trace:
        raise InputError("trace streams a canvas, and a comparison has no use for it. Leave it out.", key=("trace",))
    return params if params.seed is not None else replace(params, seed=0)
