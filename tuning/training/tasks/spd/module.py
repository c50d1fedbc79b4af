"""The loss, the metrics and the export of the speculation module."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.models.draft.spd import FILE_NAME, FORMAT_VERSION
from outrider.tuning.training.data import TrainingExample, tokens_by_frequency
from outrider.tuning.training.feature_task import TrainModule, WeightedMean
from outrider.tuning.training.features import FeatureDataset
from outrider.tuning.training.storage import save_atomically
from outrider.tuning.training.tasks.spd.layout import count_accepted
from outrider.tuning.training.tasks.spd.network import SpdNetwork
from outrider.tuning.training.tasks.spd.options import SpdTrainingOptions

_NEGATIVES = 256  # random tokens in each softmax, which keep the rare ones' logits in check


class SpdTrainModule(TrainModule):
    """Trains the speculation module on the target's distribution, at a fill that is sampled for each text."""

    draft_vocab: Tensor  # token ids, commonest first

    def __init__(self, options: SpdTrainingOptions, config: DecoderConfig, dataset: FeatureDataset) -> None:
        super().__init__()
        self._options, self._target = options, Checkpoint(config.model_source)
        ranked = tokens_by_frequency((text.reply for text in dataset.texts), self._target.vocab_size)
        self.register_buffer("draft_vocab", ranked[: options.vocabulary], persistent=False)
        self.network = SpdNetwork(options, self._target, dataset, ranked)

    def loss(self, example: TrainingExample) -> tuple[Tensor, int]:
        options, network, ids = self._options, self.network, self.draft_vocab
        fill = 1 + int(torch.multinomial(torch.tensor(network.layout.fill_shares(options.expected_acceptance)), 1))
        gap = max(0, int(torch.randint(-options.stretch, options.stretch + 1, ()))) if self.training else 0
        tokens = torch.tensor(example.text.tokens, device=ids.device)
        known = torch.zeros(len(network.head), dtype=torch.bool, device=ids.device).index_fill(0, ids, True)[tokens]
        candidates = (ids[: options.candidates], tokens[known], ids[torch.randint(len(ids), (_NEGATIVES,))])
        head, counted = network.head[torch.cat(candidates).unique()], known[example.text.prompt_length :]

        theirs = (options.sharpness * example.features.final_hidden_states[counted] @ head.T).softmax(-1)
        ours = (network(example, fill, gap)[counted] @ head.T).log_softmax(-1)
        return functional.kl_div(ours, theirs, reduction="sum"), len(ours)

    def evaluate(self, example: TrainingExample) -> dict[str, WeightedMean]:
        """The reply's first token comes from the prefill, and each later one is drafted."""
        stages, wanted = self.network.layout.stages, self.draft_vocab.new_tensor(example.text.reply[1:])
        head = self.network.head[self.draft_vocab]
        drafted = [self.draft_vocab[(self.network(example, 1 + i)[1:] @ head.T).argmax(-1)] for i in range(stages)]
        hits = [(row == wanted).tolist() for row in drafted]
        right, count = count_accepted(hits), len(wanted)
        return {
            "acceptance": WeightedMean(right, count),
            "accept_length": WeightedMean(stages * count, right + stages * (count - right)),
        } | {f"acceptance_at_fill_{fill}": WeightedMean(sum(row), count) for fill, row in enumerate(hits, 1)}

    @torch.no_grad()
    def export(self, out: Path) -> dict[str, Any]:
        target, layout, ids = self._target, self.network.layout, self.draft_vocab.sort().values
        config = {
            "version": 11,
            "outrider_format": FORMAT_VERSION,
            "hidden_size": target.config.hidden_size,
            "vocab_size": target.vocab_size,
            "draft_vocab_size": len(ids),
            "num_stages": layout.stages,
            "num_spec_layers": self._options.layers,
            "num_aggr_types": len(layout.anchors),
            "aggr_feature_bound": list(layout.anchors),
            "trained_with_use_deepest": True,
            "base_model_path": target.name,
            "spec_intermediate_size_fallback": target.config.intermediate_size,
        }
        if len(ids) < target.vocab_size:
            config["draft_token_ids"] = ids.tolist()
        if len(set(layout.stage_layers)) > 1:
            config |= {"version": 12, "stage_layers": list(layout.stage_layers)}
        tensors = {name: t.to("cpu", torch.bfloat16).contiguous() for name, t in self.network.exported(ids).items()}
        save_atomically({"state_dict": tensors, "config": config}, out / FILE_NAME)
        return {"method": "spd", "draft": str(out)}
