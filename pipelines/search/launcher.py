"""What a guided method needs beside the target's engine: a scorer, and perhaps an engine for the draft model."""

from dataclasses import fields, replace
from typing import Any

from outrider.pipelines.engine.client import EngineClient
from outrider.pipelines.registry.method import find_method, resolve_method
from outrider.pipelines.registry.search import SearchMethod
from outrider.pipelines.search.engine import SearchContext, SearchEngine
from outrider.pipelines.search.generator import GeneratorInfo
from outrider.pipelines.search.path import GeneratorRole
from outrider.pipelines.speculative.head_detection import open_draft_model
from outrider.pipelines.workers.executor import Executor
from outrider.pipelines.workers.placement import plan_worker
from outrider.pipelines.workers.scorer_pool import ScorerPool, check_scorer
from outrider.pipelines.workers.spec import ModelInfo, PlacementPlan
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError, under_setting
from outrider.platform.models.reward.scorer import ScorerSettings
from outrider.platform.text.tokenizer import Tokenizer

_LEAST_BATCH = 64  # `max_batch` counts searches, and each has many sequences


class SearchLauncher:
    """It keeps its models from one start to the next, so that a sweep loads them once."""

    def __init__(self, target: GeneratorInfo) -> None:
        self._target = target
        self._draft: GeneratorInfo | None = None
        self._writer: Executor | None = None
        self._scorers: tuple[object, ScorerPool] | None = None  # with all that they were made from
        self.loaded: dict[str, ModelInfo] = {}

    def engine_config(self, config: DecoderConfig) -> DecoderConfig:
        """For the engine that writes the target's steps."""
        method, options = _resolve(config)
        with under_setting("speculation"):
            inner = find_method(options.speculation)
            if inner.exactness != "exact" or inner.family == "diffusion":
                raise InputError(f"speculation is {inner.name}, which would change the candidates. Try auto, or plain.")
        foreign = method.draft_generates and not self._voice(config).shares_ids
        max_batch = max(config.max_batch, _LEAST_BATCH)
        return replace(
            config, method=inner.name, options={}, draft=None if foreign else config.draft, max_batch=max_batch
        )

    def plan(self, config: DecoderConfig) -> PlacementPlan:
        """Its own hosts. Refuses a method whose models are missing."""
        method, options = _resolve(config)
        if method.requirements(options).reward == "required" and not config.reward:
            raise InputError(f"{method.name} needs a reward model or function. Name one with --reward.")
        seats = {"writer": plan_worker(config, "writer")} if method.draft_generates else {}
        if method.requirements(options).reward != "unused":
            check_scorer(config, _settings(options))
            if options.scorers > 1 and config.placement != "ray":
                raise InputError("A pool of scorers needs placement: ray.", key=("scorers",))
            for place in range(1, options.scorers + 1):
                seats[f"reward {place}"] = plan_worker(config, f"reward {place}", place)
        return seats

    def start(self, config: DecoderConfig, fleet: Executor, layout: PlacementPlan) -> SearchEngine:
        """`fleet` has started the target's engine, and `layout` is the whole decoder's."""
        method, options = _resolve(config)
        fleet.reserve(layout)
        voices: dict[GeneratorRole, GeneratorInfo] = {"target": _as_loaded(self._target, fleet)}
        engines: dict[GeneratorRole, EngineClient] = {"target": EngineClient(fleet)}
        if method.draft_generates:
            voices["draft"], engines["draft"] = self._start_writer(config, fleet, layout)
        seats = {name: seat for name, seat in layout.items() if seat.role == "reward"}
        scorers = self._start_scorers(config, _settings(options), fleet, seats) if seats else None
        writing = layout["writer" if method.draft_generates else "target"].device
        overlaps = bool(seats) and all(seat.device != writing for seat in seats.values())
        drafter = fleet.model_info.get("draft")
        company = SearchContext(voices, engines, scorers, overlaps, drafter.flops_per_token if drafter else 0)
        return SearchEngine(method, options, company, config.max_batch, fleet.overrides.clock)

    def close(self) -> None:
        if self._scorers:
            self._scorers[1].close()
        if self._writer:
            self._writer.close()
        self._writer = self._scorers = None

    def _voice(self, config: DecoderConfig) -> GeneratorInfo:
        if not self._draft:
            if not config.draft:
                raise InputError(f"{config.method} needs a draft model. Name one with --draft.")
            checkpoint = open_draft_model(config.draft_source, self._target.checkpoint, config.method)
            if checkpoint.denoiser_spec:
                raise InputError(f"{config.draft} is a diffusion model, and cannot write steps. Give a causal one.")
            tokenizer = Tokenizer(checkpoint)
            self._draft = GeneratorInfo(
                checkpoint, tokenizer, checkpoint.max_model_len, not self._target.tokenizer.vocab_differences(tokenizer)
            )
        return self._draft

    def _start_writer(
        self, config: DecoderConfig, fleet: Executor, layout: PlacementPlan
    ) -> tuple[GeneratorInfo, EngineClient]:
        """Its text is kept, so it is quantised only on request."""
        voice, quantization = self._voice(config), {"target": config.quantization.get("draft")}
        changes: dict[str, Any] = {"draft": config.draft, "method": "plain", "quantization": quantization}
        own = replace(self.engine_config(config), **changes).with_draft_as_model()
        self._writer = self._writer or Executor(own, voice.tokenizer, fleet.overrides, beside=fleet)
        self._writer.start(own, {"target": replace(layout["writer"], role="target")})
        self.loaded["writer"] = self._writer.model_info["target"]
        return _as_loaded(voice, self._writer), EngineClient(self._writer)

    def _start_scorers(
        self, config: DecoderConfig, settings: ScorerSettings, fleet: Executor, seats: PlacementPlan
    ) -> ScorerPool:
        if self._scorers and self._scorers[0] != (settings, seats):
            self._scorers[1].close()
            self._scorers = None
        self._scorers = self._scorers or ((settings, seats), ScorerPool(config, settings, fleet.placement, seats))
        scorers = self._scorers[1]
        scorers.reset()
        self.loaded |= scorers.model_info
        return scorers


def _as_loaded(voice: GeneratorInfo, fleet: Executor) -> GeneratorInfo:
    """An actor sizes its own cache, which may hold less than the model's window."""
    slots = min(loaded.cache_tokens for name, loaded in fleet.model_info.items() if name != "draft")
    return replace(
        voice, max_model_len=min(voice.max_model_len, slots), flops_per_token=fleet.model_info["target"].flops_per_token
    )


def _resolve(config: DecoderConfig) -> tuple[SearchMethod, Any]:
    method, options = resolve_method(config)
    assert isinstance(method, SearchMethod)
    return method, options


def _settings(options: ScorerSettings) -> ScorerSettings:
    return ScorerSettings(**{field.name: getattr(options, field.name) for field in fields(ScorerSettings)})
