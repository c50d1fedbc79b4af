"""CLaSp: the layers to skip are chosen again as the reply goes on, to best reproduce the last token's true states."""

import math
from dataclasses import dataclass, field

from outrider.pipelines.registry.method import register
from outrider.pipelines.registry.requirements import (
    Requirements,
)
from outrider.pipelines.registry.speculative import (
    SpeculativeMethod,
)
from outrider.pipelines.speculative.drafter import BorrowedKV, DrafterContext, HiddenStates, History, Needs, Sync
from outrider.pipelines.speculative.drafters.self_draft import SelfDraftContext, SelfDrafter
from outrider.platform.core.model import Model
from outrider.platform.settings.schema import Checked, option


@dataclass(frozen=True)
class Options(Checked):
    skip_share: float = option(0.25, "Of the layers", low=0, high=1, search=(0.1, 0.6))
    interval: int = option(8, "Rounds between choices, each of which costs a wide pass", low=1, search=(1, 64))
    draft_length: int = option(8, "The most tokens drafted in a round", low=1, high=256, search=(1, 12))
    min_confidence: float = option(0.7, "End after a token less sure than this", low=0, high=1, search=(0.2, 0.9))


@dataclass
class _Lane:
    lease: BorrowedKV | None = None
    states: list[HiddenStates] = field(default_factory=list)
    model: Model | None = None
    age: int = 0  # of the model, in rounds


class ClaspDrafter(SelfDrafter):
    def __init__(self, options: Options, resources: DrafterContext) -> None:
        from outrider.pipelines.speculative.drafters.skip_layer_search import SkipLayerSearch  # it imports torch

        super().__init__(options.draft_length)
        assert resources.target and resources.num_layers
        self._options, self._target = options, resources.target
        self._skips = min(resources.num_layers - 1, math.ceil(options.skip_share * resources.num_layers))
        self._choose = SkipLayerSearch(resources.target, resources.num_layers, self._skips)
        scratch = max(options.draft_length, self._skips)
        self.needs = Needs(anchors=range(resources.num_layers + 1), whole_prompt=False, scratch_slots=scratch)
        self._lanes: dict[History, _Lane] = {}

    def observe(self, history: History, sync: Sync) -> None:
        lane = self._lanes.setdefault(history, _Lane())
        lane.lease, lane.states = sync.borrowed_kv, list(sync.states)

    def round_context(self, history: History) -> SelfDraftContext | None:
        lane = self._lanes[history]
        if not lane.lease:
            return None
        if (not lane.model or lane.age >= self._options.interval) and len(lane.lease.scratch) >= self._skips:
            latest = {states.layer: states.rows[-1] for states in lane.states}
            layers = self._choose([latest[layer] for layer in self.needs.anchors], lane.lease)
            lane.model, lane.age = self._target.without_sublayers({2 * n + part for n in layers for part in (0, 1)}), 0
            history.num_forward_tokens += self._skips
        lane.age += 1
        return SelfDraftContext(lane.model, lane.lease, self._options.min_confidence) if lane.model else None

    def forget(self, history: History, finished: bool) -> None:
        del self._lanes[history]


register(
    SpeculativeMethod(
        name="clasp",
        summary="The target drafts for itself, skipping layers that a dynamic programme chooses as the reply goes on.",
        paper="Chen et al., CLaSp: In-Context Layer Skip for Self-Speculative Decoding",
        deviations="It drafts a chain. By default it skips a quarter of the layers, since small models can spare few.",
        options=Options,
        drafter=ClaspDrafter,
        requires=Requirements(shares_target=True, replay="none"),
    )
)
