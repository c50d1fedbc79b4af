"""The options of `outrider train denoiser`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from outrider.platform.core.errors import InputError, unknown_name_error
from outrider.platform.settings.schema import Checked, option
from outrider.platform.tasks import TASKS


@dataclass(frozen=True)
class DenoiserTrainingOptions(Checked):
    """The options that training from scratch and conversion share."""

    steps: int = option(4000, "Updates of the weights", low=1)
    batch: int = option(32, "Texts in a step", low=1)
    learning_rate: float = option(3e-3, "The peak learning rate, which decays over the last half", low=0, high=10)
    warmup: int = option(50, "Steps over which the learning rate rises to its peak", low=0)
    weight_decay: float = option(0.05, "Weight decay, for the layers' matrices only", low=0, high=10)
    optimizer: Literal["muon", "adamw"] = option("muon", "For the layers' matrices; other weights always use adamw")
    block_size: int = option(4, "The block size under block attention", low=1)
    score_every: int = option(500, "Steps between evaluations on held-out texts", low=1)


@dataclass(frozen=True)
class ScratchOptions(DenoiserTrainingOptions):
    """The options for training a denoiser from scratch."""

    tasks: Sequence[str] = option(
        ("copy", "reverse", "reverse", "sort", "sort", "shuffle", "shuffle", "shuffle", "replace-random"),
        "The tasks to sample evenly from. A task that is named twice gets twice the share",
    )
    layers: int = option(4, "Decoder layers", low=1, high=64)
    width: int = option(128, "The hidden size; a multiple of 8", low=8, high=4096)
    block_share: float = option(0.5, "The share of texts under block attention, not full attention", low=0, high=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.tasks:
            raise InputError("tasks is empty. Name at least one, as in tasks=[copy,sort].")
        for task in self.tasks:
            if task not in TASKS:
                raise unknown_name_error("task", task, TASKS)
        if self.width % 8:
            raise InputError(f"width must be a multiple of 8, for four heads of even size, not {self.width}.")


@dataclass(frozen=True)
class ConversionOptions(DenoiserTrainingOptions):
    """The options for converting a causal model."""

    steps: int = option(1000, "Updates of the weights", low=1)
    batch: int = option(4, "Texts in a step", low=1)
    learning_rate: float = option(1e-4, "The peak learning rate, which decays over the last half", low=0, high=10)
    weight_decay: float = option(0.0, "Weight decay, for the layers' matrices only", low=0, high=10)
    optimizer: Literal["muon", "adamw"] = option("adamw", "For the layers' matrices; other weights always use adamw")
    score_every: int = option(100, "Steps between evaluations on held-out texts", low=1)
    held_out: int = option(16, "Texts that are evaluated and not trained on; at most a fifth of all texts", low=1)
