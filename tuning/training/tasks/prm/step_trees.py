"""A problem's labelled steps as trees of tokens, so that the backbone reads shared text once."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from outrider.platform.backends.loader import load_model, plan_model
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.core.model import Model
from outrider.platform.core.segments import OutputSpec, Segment, tree_mask
from outrider.platform.models.reward.formats import skywork_input
from outrider.platform.models.reward.scorer import ScorerInput
from outrider.tuning.training.data import TargetFeatures, TrainingText
from outrider.tuning.training.features import FeatureExtractor
from outrider.tuning.training.tasks.prm.rollouts import ProblemRecord, SolutionSteps

TREE_TOKENS = 1024  # attention costs the square of this. Only a tree of one path can be larger


@dataclass(frozen=True)
class StepTree(TrainingText):
    """The labelled steps of one problem. Its `tokens` are the nodes of a tree."""

    problem: str  # the key of its record
    parents: list[int]
    positions: list[int]
    step_ends: list[int]  # the nodes that close a step
    labels: list[float]


class BackboneExtractor(FeatureExtractor):
    """Runs the backbone's frozen layers over a tree of tokens, which no request to the engine can express."""

    @cached_property
    def _model(self) -> Model:
        checkpoint = Checkpoint(self._config.model_source)
        return load_model(checkpoint, plan_model(checkpoint, self._config, "target"), range(max(1, *self._layers)))

    def extract(self, text: TrainingText) -> TargetFeatures:
        assert isinstance(text, StepTree)
        slots, spec = np.arange(len(text.tokens), dtype=np.int32), OutputSpec(aux_hidden_layers=self._layers)
        segment = Segment(text.tokens, text.positions, slots, slots[:0], spec, tree_mask(text.parents))
        [readout] = self._model.run([segment])
        aux = {layer: rows.to("cpu", torch.bfloat16) for layer, rows in readout.aux_hidden_states.items()}
        return TargetFeatures(aux, torch.empty(0))


@dataclass
class _TreeBuilder:
    nodes: dict[tuple[int, int], int] = field(default_factory=dict)  # by parent and token
    positions: list[int] = field(default_factory=list)
    labels: dict[int, float] = field(default_factory=dict)

    def add(self, ids: list[int], label: float) -> None:
        node = -1
        for position, token in enumerate(ids):
            if (node := self.nodes.setdefault((node, token), len(self.nodes))) == len(self.positions):
                self.positions.append(position)
        self.labels[node] = label

    def num_new_nodes(self, ids: list[int]) -> int:
        """How many nodes `add` would make."""
        node = -1
        for position, token in enumerate(ids):
            if (node := self.nodes.get((node, token), -1)) < 0:
                return len(ids) - position
        return 0

    def finish(self, problem: str, backbone: str) -> StepTree:
        key = hashlib.sha256(repr((backbone, problem, list(self.nodes))).encode()).hexdigest()[:16]
        parents, tokens = map(list, zip(*self.nodes, strict=True))
        step_ends, labels = list(self.labels), list(self.labels.values())
        return StepTree(key, tokens, len(tokens), problem, parents, self.positions, step_ends, labels)


def build_step_trees(record: ProblemRecord, tokenizer: Any, max_len: int, backbone: str) -> Iterator[StepTree]:
    """Steps that end beyond `max_len` are left out. `backbone` goes into each tree's key, for the features."""
    tree = _TreeBuilder()
    for ids, label in _labelled_inputs(record, tokenizer):
        if len(ids) > max_len:
            continue
        if tree.labels and len(tree.nodes) + tree.num_new_nodes(ids) > min(max_len, TREE_TOKENS):
            yield tree.finish(record.key, backbone)
            tree = _TreeBuilder()
        tree.add(ids, label)
    if tree.labels:
        yield tree.finish(record.key, backbone)


def _labelled_inputs(record: ProblemRecord, tokenizer: Any) -> Iterator[tuple[list[int], float]]:
    """Yields the token ids and the label of each run of first steps.

    In sorted order a run of steps comes just before those that continue it, so only whole replies need encoding.
    """
    labels, waiting = record.labels(), list[SolutionSteps]()
    ordered = sorted(labels)
    for steps, after in zip(ordered, [*ordered[1:], ()], strict=True):
        waiting.append(steps)
        if after[: len(steps)] != steps:
            reply = "".join(step + record.separator for step in steps)
            ids, step_ends = skywork_input(tokenizer, ScorerInput(record.problem, reply, record.separator))
            yield from ((ids[: step_ends[len(each) - 1] + 1], labels[each]) for each in waiting)
            waiting = []
