"""How the speculation module is taught, scored and written out."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from outrider.platform.config import DecoderConfig
from outrider.platform.models.checkpoint import Checkpoint
from outrider.platform.models.module_file import FILE_NAME, FORMAT_VERSION
from outrider.tuning.training.corpus import Corpus
from outrider.tuning.training.example import Example, commonest_first
from outrider.tuning.training.kind import Learner, Mean
from outrider.tuning.training.kinds.spd.layout import accepted
from outrider.tuning.training.kinds.spd.network import Network
from outrider.tuning.training.kinds.spd.options import SpdOptions
from outrider.tuning.training.saving import save_atomically

_NEGATIVES = 256  # random tokens in each softmax, which keep the rare ones' logits in check


class SpdLearner(Learner):
    guessable: Tensor  # token ids, commonest first

    def __init__(self, options: SpdOptions, config: DecoderConfig, corpus: Corpus) -> None:
        super().__init__()
        self._options, self._target = options, Checkpoint(config.model_source)
        ranked = commonest_first((text.reply for text in corpus.texts), self._target.vocabulary)
        self.register_buffer("guessable", ranked[: options.vocabulary], persistent=False)
        self.network = Network(options, self._target, corpus, ranked)

    def loss(self, example: Example) -> tuple[Tensor, int]:
        options, network, ids = self._options, self.network, self.guessable
        fill = 1 + int(torch.multinomial(torch.tensor(network.layout.fill_shares(options.expected_acceptance)), 1))
        gap = max(0, int(torch.randint(-options.stretch, options.stretch + 1, ()))) if self.training else 0
        tokens = torch.tensor(example.text.tokens, device=ids.device)
        known = torch.zeros(len(network.head), dtype=torch.bool, device=ids.device).index_fill(0, ids, True)[tokens]
        candidates = (ids[: options.candidates], tokens[known], ids[torch.randint(len(ids), (_NEGATIVES,))])
        head, counted = network.head[torch.cat(candidates).unique()], known[example.text.prompt_length :]

        theirs = (options.sharpness * example.features.hidden[counted] @ head.T).softmax(-1)
        ours = (network(example, fill, gap)[counted] @ head.T).log_softmax(-1)
        return functional.kl_div(ours, theirs, reduction="sum"), len(ours)

    def score(self, example: Example) -> dict[str, Mean]:
        """The reply's first token comes from the prefill, and each later one is guessed."""
        stages, wanted = self.network.layout.stages, self.guessable.new_tensor(example.text.reply[1:])
        head = self.network.head[self.guessable]
        guesses = [self.guessable[(self.network(example, 1 + i)[1:] @ head.T).argmax(-1)] for i in range(stages)]
        hits = [(row == wanted).tolist() for row in guesses]
        right, count = accepted(hits), len(wanted)
        return {
            "acceptance": Mean(right, count),
            "accept_length": Mean(stages * count, right + stages * (count - right)),
        } | {f"acceptance_at_fill_{fill}": Mean(sum(row), count) for fill, row in enumerate(hits, 1)}

    @torch.no_grad()
    def export(self, out: Path) -> dict[str, Any]:
        target, layout, ids = self._target, self.network.layout, self.guessable.sort().values
        config = {
            "version": 11,
            "outrider_format": FORMAT_VERSION,
            "hidden_size": target.config.hidden_size,
            "vocab_size": target.vocabulary,
            "draft_vocab_size": len(ids),
            "num_stages": layout.stages,
            "num_spec_layers": self._options.layers,
            "num_aggr_types": len(layout.anchors),
            "aggr_feature_bound": list(layout.anchors),
            "trained_with_use_deepest": True,
            "base_model_path": target.name,
            "spec_intermediate_size_fallback": target.config.intermediate_size,
        }
        if len(ids) < target.vocabulary:
            config["draft_token_ids"] = ids.tolist()
        if len(set(layout.stage_layers)) > 1:
            config |= {"version": 12, "stage_layers": list(layout.stage_layers)}
        tensors = {name: t.to("cpu", torch.bfloat16).contiguous() for name, t in self.network.published(ids).items()}
        save_atomically({"state_dict": tensors, "config": config}, out / FILE_NAME)
        return {"method": "spd", "draft": str(out)}
