"""Reward-guided speculative decoding: the draft model writes each step, and the target rewrites those that score low.

The target's step is kept without being scored. Where the scorer has a device of its own, the draft model writes the
next step while the last step is being scored, which changes the time and the cost but never the text.
"""

from dataclasses import dataclass

from outrider.pipelines.engine.request import Pause
from outrider.pipelines.registry.search import register_search
from outrider.pipelines.search.options import RewardOptions, step_tokens_option
from outrider.pipelines.search.search import Path, PendingResult, Search, Searching, wait
from outrider.platform.core.errors import InputError
from outrider.platform.settings.schema import option


@dataclass(frozen=True)
class Options(RewardOptions):
    """The options of `reward-guided-sd`."""

    threshold: float | tuple[float, ...] = option(
        0.7,
        "The least reward that keeps a draft step; a list has one for each step, and its last repeats",
        search=(0.05, 0.95),
    )
    step_tokens: int = step_tokens_option()
    ahead: bool | None = option(None, "Draft the next step during scoring; default: if the scorer has its own device")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.threshold == ():
            raise InputError("threshold needs at least one number.", key=("threshold",))

    def threshold_of(self, step: int) -> float:
        thresholds = self.threshold if isinstance(self.threshold, tuple) else (self.threshold,)
        return thresholds[min(step, len(thresholds) - 1)]


def search(work: Search, options: Options) -> Searching[Path]:
    def draft(path: Path) -> PendingResult[Path] | None:
        return work.start_step(path, step, "draft") if work.can_generate(path, "draft") else None

    step, path = Pause((options.separator,), options.step_tokens), work.root
    ahead, drafting = work.scorer_has_own_device if options.ahead is None else options.ahead, None
    while not path.finish:
        kept = False
        if drafting := drafting or draft(path):
            [drafted] = yield from wait([drafting])
            scoring, drafting = work.start_score(drafted), draft(drafted) if ahead else None
            [reward] = yield from wait([scoring])
            kept = reward >= options.threshold_of(len(path.steps))
        if kept:
            path = drafted
        else:
            if drafting:
                drafting.cancelled, drafting = True, None
            [path] = yield from work.extend([path], step)
        work.settle(path)
    return path


register_search(
    search,
    Options,
    name="reward-guided-sd",
    aliases=("rsd",),
    summary="The draft model writes each step, and the target rewrites those that the scorer rates too low.",
    paper="Liao et al., Reward-Guided Speculative Decoding for Efficient LLM Reasoning",
    draft_generates=True,
)
