"""A plug-in's torch module as a head. It maps a state and the token drawn from it to the next state and logits."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor, nn

from outrider.pipelines.heads.head import Head
from outrider.pipelines.speculative.drafter import History, Needs, Resources, Sync
from outrider.pipelines.speculative.guesser import Guesser, as_guesses, forced_guesses
from outrider.pipelines.speculative.tree import Guesses, Node
from outrider.platform.backends.readout import read_out
from outrider.platform.errors import InputError
from outrider.platform.files import write_atomically
from outrider.platform.format_version import refuse_newer_version
from outrider.platform.loading import ModelPlan, prepare_torch
from outrider.platform.model import Model
from outrider.platform.models.checkpoint import Checkpoint
from outrider.platform.models.frozen import Frozen, native
from outrider.platform.models.head_files import HeadFiles
from outrider.platform.segments import Ids, Readout, Segment, Want

FORMAT_VERSION = 1
KEY = "outrider_plugin_head"  # of config.json, which names the method

_Place = tuple[History, tuple[int, ...]]  # a node, by its path


class OwnHead(Head):
    """Each plug-in's head is a subclass."""

    method: ClassVar[str]
    network: ClassVar[Callable[[Frozen], nn.Module]]
    layers = 0

    def __init__(self, files: HeadFiles, target: Checkpoint) -> None:
        super().__init__(files, target)
        refuse_newer_version(self.name, files.config.get("version"), FORMAT_VERSION)
        if files.config.get("target") != _shape(native(target)):
            raise InputError(f"{self.name} was trained for a target of another shape than {target.name}. Train again.")
        count = sum(tensor.numel() for tensor in files.tensors().values()) + target.vocabulary * Frozen(target).width
        self.weight_bytes, self.flops_per_token = 4 * count, 2.0 * count

    @classmethod
    def recognises(cls, files: HeadFiles, target: Checkpoint) -> bool:
        return files.config.get(KEY) == cls.method

    @classmethod
    def write(cls, network: nn.Module, target: Checkpoint, folder: Path) -> None:
        tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in network.state_dict().items()}
        write_atomically(folder / "model.safetensors", save(tensors))
        config = {KEY: cls.method, "version": FORMAT_VERSION, "target": _shape(target)}
        write_atomically(folder / "config.json", json.dumps(config))

    def load(self, plan: ModelPlan) -> "OwnModel":
        if plan.trim:
            raise InputError(f"The module of {self.method} computes its own logits. Drop draft_vocabulary.")
        prepare_torch(plan, "float32")
        network = type(self).network(target := Frozen(self.target, plan.device))
        try:
            network.load_state_dict(self.files.stored_tensors())  # its own names may look like a wrapper's
        except RuntimeError as error:
            misfit = str(error).splitlines()[1].strip()
            raise InputError(f"{self.name} does not fit the module of {self.method}. {misfit} Train again.") from None
        return OwnModel(self, network.to(plan.device).eval(), target, plan)

    def guesser(self, resources: Resources) -> Guesser:
        assert isinstance(resources.model, OwnModel)
        return OwnGuesser(resources.model)


class OwnModel(Model):
    slot_bytes = 0

    def __init__(self, head: OwnHead, network: nn.Module, target: Frozen, plan: ModelPlan) -> None:
        self.target, self.device, self._network = target, plan.device, network
        self.vocabulary, self.window, self.capacity = target.vocabulary, head.target.window, plan.capacity
        self.weight_bytes, self.description = head.weight_bytes, f"{head.method} in torch, {plan.threads} threads"

    @torch.no_grad()
    def step(self, states: Tensor, tokens: Sequence[int]) -> tuple[Tensor, Tensor]:
        return self._network(states, torch.tensor(tokens, device=self.device))

    def run(self, segments: Sequence[Segment]) -> list[Readout]:
        """From blank states, which cost what any do."""
        tokens = [segment.tokens[row] for segment in segments for row in segment.want.rows]
        _, logits = self.step(torch.zeros(len(tokens), self.target.width, device=self.device), tokens)
        shares = logits.split([len(segment.want.rows) for segment in segments])
        return [read_out(own, segment.want) for own, segment in zip(shares, segments, strict=True)]

    def export(self, slots: Ids) -> Tensor:
        return torch.empty(len(slots), 0)

    def load(self, slots: Ids, entries: Tensor) -> None:
        """It has no cache."""


class OwnGuesser(Guesser):
    stepwise = True

    def __init__(self, model: OwnModel) -> None:
        self._model, self.needs = model, Needs(anchors=(model.target.layers,), whole_prompt=False)
        self._newest: dict[History, tuple[int, Tensor]] = {}  # the target's state, with its position
        self._states: dict[History, dict[tuple[int, ...], Tensor]] = {}  # that the module gave, by path

    def observe(self, history: History, sync: Sync) -> None:
        for layer, start, rows in sync.states:
            if layer == self._model.target.layers:
                output = torch.from_numpy(np.array(rows[-1])).to(self._model.device)
                self._newest[history] = start + len(rows) - 1, self._model.target.normed(output)
                self._states[history] = {}

    def expand(self, frontiers: dict[History, list[Node]], choices: int) -> dict[Node, Guesses]:
        guesses = forced_guesses(frontiers)
        current = (h for h in frontiers if h in self._newest and self._newest[h][0] == len(h.tokens) - 2)
        places = {node: (h, node.path) for h in current for node in frontiers[h] if node not in guesses}
        if places:
            logits = self._step(list(places.values()))
            draws = [history.sampler.draw(history.tokens, path) for history, path in places.values()]
            readout = read_out(logits, Want(range(len(places)), draws, choices, vocabulary=self._model.vocabulary))
            for node, tokens, confidences in zip(places, readout.tokens, readout.confidences, strict=True):
                guesses[node] = as_guesses(tokens, confidences)
        return guesses

    def forget(self, history: History, finished: bool = False) -> None:
        self._newest.pop(history, None)
        self._states.pop(history, None)

    def _step(self, places: list[_Place]) -> Tensor:
        """The logits at each, in one call once their parents have been run."""
        if parents := {(h, path[:-1]): None for h, path in places if path and path[:-1] not in self._states[h]}:
            self._step(list(parents))
        before = [self._states[h][path[:-1]] if path else self._newest[h][1] for h, path in places]
        states, logits = self._model.step(torch.stack(before), [(path or h.tokens)[-1] for h, path in places])
        for (history, path), state in zip(places, states, strict=True):
            self._states[history][path] = state
            history.computed += 1
        return logits


def _shape(target: Checkpoint) -> dict[str, int]:
    return {"layers": target.layers, "width": target.config.hidden_size, "vocabulary": target.vocabulary}
