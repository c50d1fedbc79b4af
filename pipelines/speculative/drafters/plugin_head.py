"""The expander of a plug-in's head, whose model is in `platform/models/draft/plugin.py`."""

import numpy as np
import torch
from torch import Tensor

from outrider.pipelines.speculative.drafter import History, Needs
from outrider.pipelines.speculative.drafters.kv_cache import DraftKVCache
from outrider.pipelines.speculative.expander import Expander, Frontiers, forced_tokens, to_token_probs
from outrider.pipelines.speculative.tree import Node, TokenProbs
from outrider.platform.backends.torch.sampler import sample_logits
from outrider.platform.core.segments import OutputSpec
from outrider.platform.models.draft.plugin import PluginHeadModel

_NodeKey = tuple[History, tuple[int, ...]]  # a request, and the path of a node in its tree


class PluginHeadExpander(Expander):
    """Runs the plug-in's module once for each level. The module has no KV entries.

    `DraftKVState.outputs` holds the module's hidden state under each node's path, and the target's under None.
    """

    level_by_level = True

    def __init__(self, model: PluginHeadModel) -> None:
        self._model, self.kv_cache = model, DraftKVCache[Tensor](0, Needs((model.target.layers,), whole_prompt=False))
        super().__init__(self.kv_cache)

    def expand(self, frontiers: Frontiers, num_candidates: int) -> dict[Node, TokenProbs]:
        probs, current = forced_tokens(frontiers), filter(self._start_round, frontiers)
        if keys := {node: (h, node.path) for h in current for node in frontiers[h] if node not in probs}:
            sampling = [history.sampler.metadata(history.tokens, path) for history, path in keys.values()]
            output_spec = OutputSpec(range(len(keys)), sampling, num_candidates, vocab_size=self._model.vocab_size)
            readout = sample_logits(self._logits(list(keys.values())), output_spec)
            probs |= zip(keys, map(to_token_probs, readout.tokens, readout.confidences), strict=True)
        return probs

    def _start_round(self, history: History) -> bool:
        """Consumes the target's newest hidden state. Returns whether it is the one that sampled the last token."""
        state, target = self.kv_cache[history], self._model.target
        if rows := state.hidden_states[target.layers]:
            state.outputs = {None: target.normed(torch.from_numpy(np.array(rows[-1])).to(self._model.device))}
            state.discard_hidden_states(state.num_known_positions)
        return bool(state.outputs) and state.first_position == len(history.tokens) - 1

    def _logits(self, keys: list[_NodeKey]) -> Tensor:
        """Runs the module on these nodes in one call, after any of their ancestors that have not been computed."""
        cache = self.kv_cache
        if parents := {(h, path[:-1]): None for h, path in keys if path and path[:-1] not in cache[h].outputs}:
            self._logits(list(parents))
        inputs = torch.stack([cache[history].outputs[path[:-1] if path else None] for history, path in keys])
        hidden_states, logits = self._model.step(inputs, [(path or history.tokens)[-1] for history, path in keys])
        for (history, path), row in zip(keys, hidden_states, strict=True):
            cache[history].outputs[path] = row
            history.num_forward_tokens += 1
        return logits
