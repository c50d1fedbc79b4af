"""The role that runs a sweep's trials. It keeps the models loaded, and has its device to itself while it times."""

from typing import Any

from outrider.pipelines.decoder import Decoder
from outrider.platform.errors import OutriderError
from outrider.tuning.bench import Comparison, bench
from outrider.tuning.measure import Replies, Setup, own_contender, race
from outrider.tuning.record import conditions
from outrider.tuning.summary import BASELINE, Row, summarize
from outrider.tuning.sweep.file import Sweep


class Worker:
    def __init__(self, sweep: Sweep) -> None:
        self._sweep, self._decoder = sweep, Decoder(sweep.decoder)
        self._jobs = [self._decoder.job(prompt, sweep.params, sweep.raw) for prompt in sweep.search_prompts]
        self._baseline = self._measure(Setup(BASELINE))

    def conditions(self) -> dict[str, Any]:
        return conditions(self._decoder.loaded, self._sweep.search_prompts, self._sweep.params, self._sweep.concurrency)

    def trial(self, setup: Setup) -> Row:
        return summarize({BASELINE: self._baseline, "trial": self._measure(setup)})[1]

    def final(self, setups: dict[str, Setup]) -> Comparison:
        sweep = self._sweep
        return bench(
            self._decoder,
            setups,
            sweep.final_prompts,
            sweep.params,
            raw=sweep.raw,
            concurrency=sweep.concurrency,
            repeats=sweep.repeats,
        )

    def _measure(self, setup: Setup) -> Replies:
        replies = race({setup.method: own_contender(self._decoder, setup, self._sweep.concurrency)}, self._jobs)
        for reply in replies[setup.method][0]:
            if isinstance(reply, OutriderError):
                raise reply
        return replies[setup.method]
