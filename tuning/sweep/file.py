"""The sweep file, read and checked whole before any model is touched."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.method import find_method, install
from outrider.platform.addresses import beside
from outrider.platform.config import DecoderConfig, anchored
from outrider.platform.errors import InputError, under
from outrider.platform.files import located, read_settings
from outrider.platform.prompts import BUILT_IN, Prompt, PromptFile, read_prompt_file
from outrider.platform.prompts.prompt import NOT_IN_BODY
from outrider.platform.sampling import SamplingParams
from outrider.platform.schema import Checked, build, option
from outrider.tuning import vllm
from outrider.tuning.evaluation import Tasks
from outrider.tuning.jobs import portable
from outrider.tuning.load import Load
from outrider.tuning.measure import BASELINE, Setup
from outrider.tuning.profile import Profile, read_profile
from outrider.tuning.quality import MAX_SCORE_LOSS
from outrider.tuning.results import Basis
from outrider.tuning.scoring import Scoring
from outrider.tuning.selection import choose_prompts, measurable
from outrider.tuning.sweep.goal import Goal
from outrider.tuning.sweep.halves import halves
from outrider.tuning.sweep.space import DEVICES, Space, fixed_values, search_space
from outrider.tuning.workload import repeatable

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_USUAL_TRIALS, _MOST_TRIALS = 20, 100_000


@dataclass(frozen=True)
class Settings(Checked):
    """The file's keys. docs/sweeps.md has their meanings."""

    methods: list[str] = field(default_factory=list)
    decoder: dict[str, Any] = field(default_factory=dict)
    plugins: str | list[str] | None = None  # the decoder's, which may stand here instead
    name: str | None = None
    prompts: str | None = None
    column: str | None = None
    encoding: str | None = None
    raw: bool = False
    skip_bad_rows: bool = False
    trace_text: str | None = None
    limit: int = option(128, "Prompts to use, half for the search and half for the finalists", low=1)
    sampling: dict[str, Any] = field(default_factory=dict)
    space: dict[str, Any] = field(default_factory=dict)
    engine: Literal["outrider", "vllm"] = "outrider"
    objective: str | list[str] = "tokens_per_s"
    constraints: dict[str, float] = field(default_factory=dict)
    max_score_loss: float | None = option(None, "That a lossy method may have, against plain", low=0, high=1)
    scorer: str | None = None  # by name, since a function cannot be sent to a worker
    lm_eval: Tasks | None = None
    concurrency: int | None = None
    rate: float | None = None
    arrivals: Literal["logged"] | None = None
    trials: int | None = option(None, "In all, counting those of earlier runs", low=1, high=_MOST_TRIALS)
    minutes: float | None = option(None, "Of searching in all, after which no trial starts", low=0)
    prune: bool = True
    replay: bool = True
    profile: str | None = None
    workers: int | None = option(None, "Trials at once; by default one for each device", low=1, high=1024)
    repeats: int = option(2, "Of the finalists' measurement", low=1, high=1000)
    seed: int = option(0, "Of the search, and of the choice of prompts", low=0, high=(1 << 31) - 1)
    tracking: str | None = None
    log_text: bool = False
    storage: str | None = None


@dataclass(frozen=True)
class Sweep:
    name: str
    settings: Settings
    decoder: DecoderConfig  # plain, on the canvas that the file fixes
    params: SamplingParams
    space: Space
    goal: Goal
    load: Load
    search_prompts: list[Prompt]
    final_prompts: list[Prompt]
    profile: Profile | None
    unchecked: PromptFile | None = None  # the whole prompt file, until `for_model` has checked its rows
    skipped_rows: int = 0

    def for_model(self, decoder: Decoder) -> "Sweep":
        """The sweep with prompts that the model can take. It lists the bad rows, and loads no weights."""
        if (file := self.unchecked) is None:
            return self
        settings = self.settings
        (search, final), skipped = choose_prompts(
            file,
            lambda usable: halves(file.prompts, settings.limit, self.load, settings.seed, usable),
            decoder,
            self.params,
            raw=settings.raw,
            trace_text=settings.trace_text,
        )
        return replace(self, search_prompts=search, final_prompts=final, unchecked=None, skipped_rows=skipped)

    def without_bodies(self) -> "Sweep":
        """The sweep with its rows as outrider 0.1.0 ran them, to go on with the trials that that version stored."""
        search, final = ([own.without_body() for own in half] for half in (self.search_prompts, self.final_prompts))
        return replace(self, search_prompts=search, final_prompts=final)

    @property
    def trials(self) -> int:
        return self.settings.trials or (_USUAL_TRIALS if self.settings.minutes is None else _MOST_TRIALS)

    @property
    def basis(self) -> Basis:
        """Of whatever is not replayed from this machine's own curves."""
        return "predicted" if self.profile else "measured"

    @property
    def is_guided(self) -> bool:
        """Whether any of its methods is."""
        return any(Setup(method).is_guided for method in self.space)

    @property
    def plain(self) -> Setup:
        return self.baseline(Setup(BASELINE, self.decoder.options))

    def baseline(self, setup: Setup) -> Setup:
        """Where devices are searched, plain has the fewest that hold the target."""
        fewest = self.decoder.pipeline_parallel * self.decoder.tensor_parallel
        return replace(setup.baseline, devices=fewest if _splits_devices(self.space) else None)


def read_sweep(path: Path, overrides: Mapping[str, Any] | None = None, *decoder_layers: Mapping[str, Any]) -> Sweep:
    """Paths in the file are relative to it. `overrides` replace its keys, and those of its `sampling` one by one."""
    values, overrides = _anchored(read_settings(path, FORMAT_VERSION), path), dict(overrides or {})
    typed = overrides.pop("sampling", {})
    with located(path, overridden=bool(overrides or typed or any(decoder_layers))):
        settings = build(Settings, values | overrides, "sweep setting")
        params = _params(sampling := settings.sampling | typed)
        decoder, space = _decoder_and_space(settings, path, decoder_layers)
        load, goal = Load(settings.concurrency, settings.rate, settings.arrivals), _goal(settings)
        scoring = Scoring.named(settings.scorer)
        if settings.lm_eval:
            with under("lm_eval"):
                settings.lm_eval.check()

    file = _read_prompts(settings).changed(
        lambda prompt: prompt.capped(sampling.get("max_tokens")).overridden(**typed).with_defaults(**sampling)
    )
    file = measurable(file, load, scoring)
    rows = file.prompts
    if (unmet := [name for name in NOT_IN_BODY if sampling.get(name)]) and any(row.body is not None for row in rows):
        raise InputError(f"{path}: the rows of {file.name} are requests, which set their own {unmet[0]}. Leave it out.")
    search, final = halves(rows, settings.limit, load, settings.seed)
    if len(rows) > settings.limit:
        log.info("Using %d of the %d prompts. `limit` sets how many.", settings.limit, len(rows))
    scoring.check([*search, *final])
    if (
        "score" in goal.figures
        and not settings.lm_eval
        and not all(any(map(scoring.scorer_for, h)) for h in (search, final))
    ):
        raise InputError(f"{path} asks for a score, and too few prompts have references. Add some, or give lm_eval.")
    profile = read_profile(Path(settings.profile)) if settings.profile else None
    name = settings.name or path.stem
    return Sweep(name, settings, decoder, params, space, goal, load, search, final, profile, unchecked=file)


def _read_prompts(settings: Settings) -> PromptFile:
    return read_prompt_file(
        settings.prompts or BUILT_IN,
        column=settings.column,
        encoding=settings.encoding,
        raw=settings.raw,
        skip_bad_rows=settings.skip_bad_rows,
    )


def _anchored(values: Mapping[str, Any], path: Path) -> dict[str, Any]:
    values = {key: value for key, value in values.items() if value is not None}
    paths = (key for key in ("prompts", "profile", "trace_text") if isinstance(values.get(key), str))
    values |= {key: beside(path, values[key]) for key in paths}
    if isinstance(scorer := values.get("scorer"), str) and ".py:" in scorer:
        values["scorer"] = portable(str(path.parent.resolve() / scorer))
    if isinstance(tasks := values.get("lm_eval"), dict) and isinstance(tasks.get("include_path"), str):
        values["lm_eval"] = tasks | {"include_path": beside(path.resolve(), tasks["include_path"])}
    return values


def _params(sampling: Mapping[str, Any]) -> SamplingParams:
    with under("sampling"):
        params = repeatable(build(SamplingParams, sampling, "sampling setting"))
        if params.max_tokens < 2:
            problem = "max_tokens must be at least 2, since decoding is timed from the first token on."
            raise InputError(problem, key=("max_tokens",))
    return params


def _decoder_and_space(
    settings: Settings, path: Path, layers: tuple[Mapping[str, Any], ...]
) -> tuple[DecoderConfig, Space]:
    if settings.plugins and settings.decoder.get("plugins"):
        raise InputError("plugins is given under decoder too. Keep one list.", key=("plugins",))
    with under("decoder"):
        own = settings.decoder | ({"plugins": settings.plugins} if settings.plugins else {})
        layers, pasted = (
            tuple(map(portable, (anchored(own, path.parent), *layers))),
            ("version", "method"),
        )  # with a decoder file
        decoder = DecoderConfig.from_values(*({k: v for k, v in own.items() if k not in pasted} for own in layers))
    install(decoder.plugins)
    methods, ranges = settings.methods, {key: [value] for key, value in decoder.options.items()} | settings.space
    if settings.engine == "vllm":
        usable = [name for name in vllm.METHODS if decoder.draft or find_method(name).draft_model != "required"]
        methods, ranges = vllm.restrict(methods or usable, ranges)
    if not methods:
        raise InputError("methods is empty. Name at least one, such as speculative.", key=("methods",))
    space = search_space([find_method(name) for name in methods], ranges)
    if settings.profile and (guided := [name for name in space if Setup(name).is_guided]):
        raise InputError(f"{guided[0]} is only ever run for real, so it cannot be predicted. Drop the profile.")
    canvas = Setup(BASELINE, fixed_values(ranges)).baseline.options
    placement = "ray" if _splits_devices(space) else decoder.placement
    return replace(decoder, method=BASELINE, options=canvas, placement=placement), space


def _splits_devices(space: Space) -> bool:
    return any(DEVICES in own for own in space.values())


def _goal(settings: Settings) -> Goal:
    """A lossy method is held close to plain, unless the file sets a floor of its own, or is after score anyway."""
    objectives = [settings.objective] if isinstance(settings.objective, str) else settings.objective
    loss, floored = settings.max_score_loss, settings.constraints.keys() & {"score", "agreement", "score_loss"}
    free = loss is None and (floored or objectives[:1] == ["score"])
    usual = {} if free else {"score_loss": MAX_SCORE_LOSS if loss is None else loss}
    return Goal(objectives, usual | settings.constraints)
