"""The prompts that the search uses, and those that are kept for the finalists.

The sweep file, read and checked whole before any model is touched.
"""

import itertools
import logging
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.registry.method import find_method, install_plugins
from outrider.platform.config import DecoderConfig, resolve_paths
from outrider.platform.core.errors import InputError, under_setting
from outrider.platform.data.uris import resolve_relative_to
from outrider.platform.prompts import BUILT_IN, Prompt, PromptFile, read_prompt_file, sample_prompts
from outrider.platform.prompts.prompt import NOT_IN_BODY
from outrider.platform.sampling.params import SamplingParams
from outrider.platform.settings.schema import Checked, build, option
from outrider.platform.settings.yaml_files import naming_error_line, read_settings
from outrider.tuning.bench.prompt_selection import check_measurable, select_prompts
from outrider.tuning.bench.quality import MAX_SCORE_LOSS
from outrider.tuning.bench.workload import LoadPattern, comparable_params
from outrider.tuning.evaluation import LmEvalTasks
from outrider.tuning.evaluation.scoring import AnswerScorer
from outrider.tuning.method_config import BASELINE, MethodConfig
from outrider.tuning.ray_job import relative_to_job
from outrider.tuning.replay.profile import Profile, read_profile
from outrider.tuning.results.schema import TimingBasis
from outrider.tuning.sweep import vllm
from outrider.tuning.sweep.objectives import Objectives
from outrider.tuning.sweep.space import DEVICES, SearchSpace, fixed_values, search_space


def split_prompts(
    prompts: Sequence[Prompt],
    limit: int,
    load: LoadPattern,
    seed: int,
    usable: Callable[[Prompt], bool] = lambda _: True,
) -> tuple[list[Prompt], list[Prompt]]:
    """The two halves share no prompt, unless there is only one. `usable` is asked only about the prompts drawn."""
    if load.arrivals or prompts[0].lengths:  # a trace's neighbouring rows share their prefixes
        return _split_in_order(prompts, limit, seed, usable)
    distinct = list({_content(prompt): prompt for prompt in reversed(prompts)}.values())[::-1]
    chosen = sample_prompts(distinct, limit, seed, usable)
    search = sample_prompts(chosen, (len(chosen) + 1) // 2 or 1, seed)
    final = _without(chosen, search) or search
    return _interleave_categories(search, seed), _interleave_categories(final, seed)


def _split_in_order(
    prompts: Sequence[Prompt], limit: int, seed: int, usable: Callable[[Prompt], bool]
) -> tuple[list[Prompt], list[Prompt]]:
    """Two stretches of a log, one after the other, so that each keeps its rhythm."""
    start = random.Random(seed).randrange(max(1, len(prompts) - limit + 1))
    in_order = sorted(prompts, key=lambda prompt: prompt.arrival or 0)
    later = list(itertools.islice(filter(usable, in_order[start:]), limit))
    earlier = list(itertools.islice(filter(usable, reversed(in_order[:start])), limit - len(later)))
    stretch = earlier[::-1] + later
    search = stretch[: (len(stretch) + 1) // 2]
    return search, _without(stretch, search) or search


def _interleave_categories(prompts: list[Prompt], seed: int) -> list[Prompt]:
    """A category at a time would mislead a pruner, which sees only the first few."""
    turns: dict[str | None, int] = {}

    def turn(prompt: Prompt) -> int:
        turns[prompt.category] = turns.get(prompt.category, 0) + 1
        return turns[prompt.category]

    return sorted(random.Random(seed).sample(prompts, len(prompts)), key=turn)


def _without(prompts: Sequence[Prompt], seen: Sequence[Prompt]) -> list[Prompt]:
    contents = set(map(_content, seen))
    return [prompt for prompt in prompts if _content(prompt) not in contents]


def _content(prompt: Prompt) -> str:
    if prompt.lengths:
        return prompt.where
    prompt = prompt.without_body()  # which keeps the choice that a saved sweep made
    return repr(prompt.token_ids or prompt.messages or [{"role": "user", "content": prompt.text}])


log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_DEFAULT_TRIALS, _MAX_TRIALS = 20, 100_000


@dataclass(frozen=True)
class SweepFile(Checked):
    """The file's keys. docs/guides/sweeps.md has their meanings."""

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
    lm_eval: LmEvalTasks | None = None
    concurrency: int | None = None
    rate: float | None = None
    arrivals: Literal["logged"] | None = None
    trials: int | None = option(None, "In all, counting those of earlier runs", low=1, high=_MAX_TRIALS)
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
class SweepConfig:
    name: str
    settings: SweepFile
    decoder: DecoderConfig  # plain, on the canvas that the file fixes
    params: SamplingParams
    space: SearchSpace
    objectives: Objectives
    load: LoadPattern
    search_prompts: list[Prompt]
    holdout_prompts: list[Prompt]
    profile: Profile | None
    unchecked_file: PromptFile | None = None  # the whole prompt file, until `for_model` has checked its rows
    skipped_rows: int = 0

    def for_model(self, decoder: Decoder) -> "SweepConfig":
        """The sweep with prompts that the model can take. It lists the bad rows, and loads no weights."""
        if (file := self.unchecked_file) is None:
            return self
        settings = self.settings
        (search, final), skipped = select_prompts(
            file,
            lambda usable: split_prompts(file.prompts, settings.limit, self.load, settings.seed, usable),
            decoder,
            self.params,
            raw=settings.raw,
            trace_text=settings.trace_text,
        )
        return replace(self, search_prompts=search, holdout_prompts=final, unchecked_file=None, skipped_rows=skipped)

    def without_bodies(self) -> "SweepConfig":
        """The sweep with its rows as outrider 0.1.0 ran them, to go on with the trials that that version stored."""
        search, final = ([own.without_body() for own in half] for half in (self.search_prompts, self.holdout_prompts))
        return replace(self, search_prompts=search, holdout_prompts=final)

    @property
    def num_trials(self) -> int:
        return self.settings.trials or (_DEFAULT_TRIALS if self.settings.minutes is None else _MAX_TRIALS)

    @property
    def basis(self) -> TimingBasis:
        """Of whatever is not replayed from this machine's own curves."""
        return "predicted" if self.profile else "measured"

    @property
    def is_guided(self) -> bool:
        """Whether any of its methods is."""
        return any(MethodConfig(method).is_guided for method in self.space)

    @property
    def plain(self) -> MethodConfig:
        return self.baseline(MethodConfig(BASELINE, self.decoder.options))

    def baseline(self, method_config: MethodConfig) -> MethodConfig:
        """Where devices are searched, plain has the fewest that hold the target."""
        fewest = self.decoder.pipeline_parallel * self.decoder.tensor_parallel
        return replace(method_config.baseline, devices=fewest if _searches_devices(self.space) else None)


def read_sweep(
    path: Path, overrides: Mapping[str, Any] | None = None, *decoder_layers: Mapping[str, Any]
) -> SweepConfig:
    """Paths in the file are relative to it. `overrides` replace its keys, and those of its `sampling` one by one."""
    values, overrides = _resolve_paths(read_settings(path, FORMAT_VERSION), path), dict(overrides or {})
    typed = overrides.pop("sampling", {})
    with naming_error_line(path, overridden=bool(overrides or typed or any(decoder_layers))):
        settings = build(SweepFile, values | overrides, "sweep setting")
        params = _params(sampling := settings.sampling | typed)
        decoder, space = _decoder_and_space(settings, path, decoder_layers)
        load, objectives = LoadPattern(settings.concurrency, settings.rate, settings.arrivals), _objectives(settings)
        scorer = AnswerScorer.from_name(settings.scorer)
        if settings.lm_eval:
            with under_setting("lm_eval"):
                settings.lm_eval.check()

    file = _read_prompts(settings).map(
        lambda prompt: prompt.capped(sampling.get("max_tokens")).overridden(**typed).with_defaults(**sampling)
    )
    file = check_measurable(file, load, scorer)
    rows = file.prompts
    if (unmet := [name for name in NOT_IN_BODY if sampling.get(name)]) and any(row.body is not None for row in rows):
        raise InputError(f"{path}: the rows of {file.name} are requests, which set their own {unmet[0]}. Leave it out.")
    search, final = split_prompts(rows, settings.limit, load, settings.seed)
    if len(rows) > settings.limit:
        log.info("Using %d of the %d prompts. `limit` sets how many.", settings.limit, len(rows))
    scorer.check([*search, *final])
    if (
        "score" in objectives.metrics
        and not settings.lm_eval
        and not all(any(map(scorer.scorer_for, h)) for h in (search, final))
    ):
        raise InputError(f"{path} asks for a score, and too few prompts have references. Add some, or give lm_eval.")
    profile = read_profile(Path(settings.profile)) if settings.profile else None
    name = settings.name or path.stem
    return SweepConfig(
        name, settings, decoder, params, space, objectives, load, search, final, profile, unchecked_file=file
    )


def _read_prompts(settings: SweepFile) -> PromptFile:
    return read_prompt_file(
        settings.prompts or BUILT_IN,
        column=settings.column,
        encoding=settings.encoding,
        raw=settings.raw,
        skip_bad_rows=settings.skip_bad_rows,
    )


def _resolve_paths(values: Mapping[str, Any], path: Path) -> dict[str, Any]:
    values = {key: value for key, value in values.items() if value is not None}
    paths = (key for key in ("prompts", "profile", "trace_text") if isinstance(values.get(key), str))
    values |= {key: resolve_relative_to(path, values[key]) for key in paths}
    if isinstance(scorer := values.get("scorer"), str) and ".py:" in scorer:
        values["scorer"] = relative_to_job(str(path.parent.resolve() / scorer))
    if isinstance(tasks := values.get("lm_eval"), dict) and isinstance(tasks.get("include_path"), str):
        values["lm_eval"] = tasks | {"include_path": resolve_relative_to(path.resolve(), tasks["include_path"])}
    return values


def _params(sampling: Mapping[str, Any]) -> SamplingParams:
    with under_setting("sampling"):
        params = comparable_params(build(SamplingParams, sampling, "sampling setting"))
        if params.max_tokens < 2:
            problem = "max_tokens must be at least 2, since decoding is timed from the first token on."
            raise InputError(problem, key=("max_tokens",))
    return params


def _decoder_and_space(
    settings: SweepFile, path: Path, layers: tuple[Mapping[str, Any], ...]
) -> tuple[DecoderConfig, SearchSpace]:
    if settings.plugins and settings.decoder.get("plugins"):
        raise InputError("plugins is given under decoder too. Keep one list.", key=("plugins",))
    with under_setting("decoder"):
        own = settings.decoder | ({"plugins": settings.plugins} if settings.plugins else {})
        layers, pasted = (
            tuple(map(relative_to_job, (resolve_paths(own, path.parent), *layers))),
            ("version", "method"),
        )  # with a decoder file
        decoder = DecoderConfig.from_values(*({k: v for k, v in own.items() if k not in pasted} for own in layers))
    install_plugins(decoder.plugins)
    methods, ranges = settings.methods, {key: [value] for key, value in decoder.options.items()} | settings.space
    if settings.engine == "vllm":
        usable = [name for name in vllm.METHODS if decoder.draft or find_method(name).draft_model != "required"]
        methods, ranges = vllm.restrict_space(methods or usable, ranges)
    if not methods:
        raise InputError("methods is empty. Name at least one, such as speculative.", key=("methods",))
    space = search_space([find_method(name) for name in methods], ranges)
    if settings.profile and (guided := [name for name in space if MethodConfig(name).is_guided]):
        raise InputError(f"{guided[0]} is only ever run for real, so it cannot be predicted. Drop the profile.")
    canvas = MethodConfig(BASELINE, fixed_values(ranges)).baseline.options
    placement = "ray" if _searches_devices(space) else decoder.placement
    return replace(decoder, method=BASELINE, options=canvas, placement=placement), space


def _searches_devices(space: SearchSpace) -> bool:
    return any(DEVICES in own for own in space.values())


def _objectives(settings: SweepFile) -> Objectives:
    """A lossy method is held close to plain, unless the file sets a floor of its own, or is after score anyway."""
    objectives = [settings.objective] if isinstance(settings.objective, str) else settings.objective
    loss, floored = settings.max_score_loss, settings.constraints.keys() & {"score", "agreement", "score_loss"}
    free = loss is None and (floored or objectives[:1] == ["score"])
    usual = {} if free else {"score_loss": MAX_SCORE_LOSS if loss is None else loss}
    return Objectives(objectives, usual | settings.constraints)
