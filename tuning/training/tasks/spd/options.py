"""The options for training the speculation module, and the pipeline layout that they describe."""

from dataclasses import dataclass
from itertools import accumulate

from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.core.errors import InputError
from outrider.platform.models.builder import check_native
from outrider.platform.settings.schema import option
from outrider.tuning.training.feature_task import TrainingOptions
from outrider.tuning.training.tasks.spd.layout import SpdLayout


@dataclass(frozen=True)
class SpdTrainingOptions(TrainingOptions):
    """The options of `outrider train spd`."""

    epochs: int = option(2, "Passes over the training texts", low=1)
    batch: int = option(1, "Texts in a step, over all the workers", low=1)
    learning_rate: float = option(4e-4, "The peak learning rate, which decays linearly to zero", low=0, high=10)
    stages: int | None = option(None, "Stages of the pipeline; 4 unless stage_layers says otherwise", low=2)
    stage_layers: list[int] | None = option(None, "Layers in each stage; by default as even as can be")
    anchors: list[int] | None = option(None, "Layers whose input the module reads, from 0 up")
    layers: int = option(2, "Decoder layers in the module. It takes two to copy from the context", low=1, high=64)
    every_mlp: bool = option(False, "Train the MLP of every layer, and not only the last one's")
    stretch: int = option(1024, "Half of the prompts are moved up to this far back, as if they were long", low=0)
    vocabulary: int | None = option(None, "Draft only among this many tokens; by default among all", low=2)
    candidates: int = option(2048, "Frequent tokens in the loss's softmax, beside each text's own", low=1)
    sharpness: float = option(1.5, "Multiplies the target's logits in the loss", low=0.01, high=100)
    expected_acceptance: float = option(
        0.5, "The acceptance rate that sets how often each fill is sampled", low=0, high=1
    )

    def layout(self, target: Checkpoint) -> SpdLayout:
        check_native(target, "A pipeline module", "Run spd with no module.")
        depth = target.config.num_hidden_layers
        sizes = self._sizes(depth)
        ends = list(accumulate(sizes[:-1]))
        anchors = self.anchors if self.anchors is not None else sorted({0, *ends[:3], depth - 1})
        if anchors[:1] != [0] or anchors != sorted(set(anchors)) or anchors[-1] > depth:
            raise InputError(
                f"anchors must start at 0 and rise to at most {depth}, the target's layers, not {anchors}."
            )
        if len(anchors) > len(sizes) + 1:
            raise InputError(f"{len(sizes)} stages take at most {len(sizes) + 1} anchors, not {len(anchors)}.")
        return SpdLayout(tuple(sizes), tuple(anchors))

    def _sizes(self, depth: int) -> list[int]:
        if (sizes := self.stage_layers) is None:
            if (stages := self.stages or 4) > depth:
                raise InputError(f"The target's {depth} layers cannot fill {stages} stages. Lower stages.")
            return [depth // stages + (stage < depth % stages) for stage in range(stages)]
        if len(sizes) < 2 or min(sizes) < 1 or sum(sizes) != depth:
            raise InputError(f"stage_layers must be two or more positive counts that add up to {depth}, not {sizes}.")
        if self.stages not in (None, len(sizes)):
            raise InputError(f"stage_layers has {len(sizes)} stages, and stages is {self.stages}. Leave stages out.")
        return sizes
