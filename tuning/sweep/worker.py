"""The role that runs a sweep's trials. It keeps the models loaded, and has its device to itself while it times."""

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.method import find_method
from outrider.platform.errors import OutriderError
from outrider.tuning.bench import Comparison, bench
from outrider.tuning.measure import Replies, Setup, own_contender, race
from outrider.tuning.summary import BASELINE, Row, summarize
from outrider.tuning.sweep.file import Sweep


class Worker:
    def __init__(self, sweep: Sweep) -> None:
        self._sweep, self._decoder = sweep, Decoder(sweep.decoder)
        self._jobs = [self._decoder.job(prompt, sweep.params, sweep.raw) for prompt in sweep.search_prompts]
        if any(find_method(method).draft_model != "unused" for method in sweep.space) and sweep.decoder.draft:
            self._decoder.start(method="speculative")  # a drafter that cannot load fails the sweep, not its trials
        self._baseline = self._measure(Setup(BASELINE))
        self._measured: dict[str, Row] = {}

    def ready(self) -> None:
        """Returns once the models are loaded and plain is timed."""

    def trial(self, setup: Setup) -> Row:
        """A point is timed once. Were it timed whenever it came up, its luckiest run would win."""
        if (key := repr(setup)) not in self._measured:
            self._measured[key] = summarize({BASELINE: self._baseline, key: self._measure(setup)})[1]
        return self._measured[key]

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
