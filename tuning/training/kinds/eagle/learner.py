"""How a head is taught, scored and written out."""

import json
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from outrider.pipelines.heads.head import FORMAT_VERSION
from outrider.platform.config import DecoderConfig
from outrider.platform.files import write_atomically
from outrider.platform.models.checkpoint import Checkpoint
from outrider.tuning.training.corpus import Corpus
from outrider.tuning.training.example import Example, common_opening, commonest_first
from outrider.tuning.training.kind import Learner, Mean
from outrider.tuning.training.kinds.eagle.layer import Drafts
from outrider.tuning.training.kinds.eagle.networks import Network
from outrider.tuning.training.kinds.eagle.options import Eagle3Options, EagleOptions
from outrider.tuning.training.kinds.eagle.products import mixed_precision, product

_SAMPLED_TEXTS, _SAMPLED_TOKENS = 64, 8192
_COMMON_SHARE = 0.8  # of the candidates. The random ones keep rare tokens' logits in check
_BRANCHES = 4  # a chain is trained a level further if its token was among this many guesses, as in a tree


class EagleLearner(Learner):
    ranked: Tensor  # token ids, commonest first

    def __init__(self, kind: type[Network], options: EagleOptions, config: DecoderConfig, corpus: Corpus) -> None:
        super().__init__()
        self._options, target = options, Checkpoint(config.model_source)
        self._opening = len(common_opening([text.tokens[: text.prompt_length] for text in corpus.texts]))
        ranked = commonest_first((text.tokens[self._opening :] for text in corpus.texts), target.vocabulary)
        self.register_buffer("ranked", ranked, persistent=False)
        self._guessable = slice(options.vocabulary if isinstance(options, Eagle3Options) else None)
        sample = [Example(one.text, one.features.to("cpu")) for one in islice(corpus, _SAMPLED_TEXTS)]
        self.network = kind(target, options.read(target), sample, ranked[:_SAMPLED_TOKENS])

    def loss(self, example: Example) -> tuple[Tensor, int]:
        """The prompt's end counts too, for as many rows as the reply has, unless every prompt shares it."""
        options, network, text, device = self._options, self.network, example.text, self.ranked.device
        first = min(text.prompt_length - 1, max(self._opening, text.prompt_length - len(text.reply)))
        tokens, total = torch.tensor(text.tokens, device=device), torch.zeros((), device=device)
        if len(tokens) - 2 <= first:
            return total, 0
        gap = max(0, int(torch.randint(-options.stretch, options.stretch + 1, ()))) if self.training else 0
        ids, finals = self._candidates(tokens), network.final_states(example)
        columns, head = torch.searchsorted(ids, tokens), network.head[ids]

        with mixed_precision(device):
            head = head if torch.is_autocast_enabled(device.type) else head.float()
            theirs = product(options.sharpness * finals[first + 1 :], head).softmax(-1, torch.float32)
            reading = network.read(example, gap, options.noise * self.training)
            drafts, rows = network.begin(reading, first), 0
            for level in range(options.steps):
                ours = product(network.for_head(drafts.output), head).log_softmax(-1, torch.float32)
                on_tokens = -(ours * theirs[drafts.ends - first]).sum()
                total = total + network.loss(on_tokens, drafts.output, finals[drafts.ends + 1])
                rows += len(ours)
                if level + 1 == options.steps:
                    break
                is_drafted = (ours > ours.gather(1, columns[drafts.ends + 2, None])).sum(1) < _BRANCHES
                drafts = _going_on(drafts, is_drafted & (drafts.origins >= text.prompt_length - 1), len(tokens))
                drafts = network.extend(reading, drafts)
        return total, rows

    def score(self, example: Example) -> dict[str, Mean]:
        """Of greedy chains from every position of the reply. A level counts where those before it were right."""
        network, text, ids = self.network, example.text, self.ranked[self._guessable]
        if len(text.reply) < 2:
            return {}
        tokens, head, reading = ids.new_tensor(text.tokens), network.head[ids].float(), network.read(example)
        drafts, levels = network.begin(reading, text.prompt_length - 1), []
        for _ in range(self._options.steps):
            is_right = ids[(network.for_head(drafts.output) @ head.T).argmax(-1)] == tokens[drafts.ends + 2]
            levels.append(Mean(int(is_right.sum()), len(is_right)))
            drafts = network.extend(reading, _going_on(drafts, is_right, len(tokens)))
        length = Mean(levels[0].weight + sum(level.total for level in levels), levels[0].weight)
        return {"accept_length": length} | {f"acceptance_at_level_{n}": mean for n, mean in enumerate(levels, 1)}

    @torch.no_grad()
    def export(self, out: Path) -> dict[str, Any]:
        network, folder = self.network, out / "head"
        settings, tensors = network.published(self.ranked[self._guessable].sort().values)
        settings |= {"rope_theta": network.config.rope_parameters["rope_theta"], "dtype": "bfloat16"}
        stored = {
            name: tensor.to("cpu", torch.bfloat16 if tensor.is_floating_point() else None, copy=True).contiguous()
            for name, tensor in tensors.items()
        }
        write_atomically(folder / "model.safetensors", save(stored, {"format": "pt"}))
        config = network.config.to_diff_dict() | settings | {"outrider_format": FORMAT_VERSION}
        write_atomically(folder / "config.json", json.dumps(config, indent=2) + "\n")
        return {"method": network.method, "draft": str(folder)}

    def _candidates(self, tokens: Tensor) -> Tensor:
        """Ascending ids."""
        count = min(len(self.ranked), max(self._options.candidates, 2 * len(tokens.unique())))
        priorities = torch.rand(len(self.ranked), device=tokens.device)
        priorities[self.ranked[: int(count * _COMMON_SHARE)]], priorities[tokens] = 1, 2
        return priorities.topk(count, sorted=False).indices.sort().values


def _going_on(drafts: Drafts, wanted: Tensor, length: int) -> Drafts:
    """The wanted chains, of those for which a text of this length has another level."""
    return drafts.only((wanted & (drafts.ends + 3 < length)).nonzero()[:, 0])
