"""A PARD checkpoint: an ordinary small model, whose config names the mask token that it was adapted to."""

import math

from outrider.platform.backends.loader import ModelPlan, load_model
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.core.errors import InputError
from outrider.platform.core.model import Model
from outrider.platform.models.builder import check_native
from outrider.platform.models.draft.head import DraftHead, HeadFiles
from outrider.platform.profiling.flops import flops_per_token
from outrider.platform.text.tokenizer import Tokenizer


class PardHead(DraftHead):
    description = "a PARD model"
    is_model = True

    def __init__(self, files: HeadFiles, target: Checkpoint) -> None:
        super().__init__(files, target)
        self.checkpoint = own = Checkpoint(files.source)
        self.mask_token = files.config["pard_token"]
        if (variant := files.config.get("spd_type", "pard")) != "pard":
            raise InputError(f"{own.name} has spd_type {variant!r}, which is not implemented. Use a plain PARD model.")
        if type(self.mask_token) is not int or not 0 <= self.mask_token < own.vocab_size:
            raise InputError(
                f"The pard_token of {own.name}, {self.mask_token!r}, is not among its {own.vocab_size:,} tokens. "
                "Use the config.json that came with these weights."
            )
        check_native(own, "pard", "Use a PARD model of one of those families.")
        Tokenizer(target).check_same_vocab(Tokenizer(own))
        self.num_layers = own.num_layers
        self.weight_bytes = own.dtype.itemsize * sum(math.prod(shape) for _, shape, _ in own.tensors.values())
        self.flops_per_token = flops_per_token(own)

    @classmethod
    def matches(cls, files: HeadFiles, target: Checkpoint) -> bool:
        return "pard_token" in files.config

    def load(self, plan: ModelPlan) -> Model:
        return load_model(self.checkpoint, plan)
