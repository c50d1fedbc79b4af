"""A PARD checkpoint: an ordinary small model, whose config names the mask token that it was adapted to."""

import math

from outrider.pipelines.heads.head import Head
from outrider.pipelines.speculative.draft_model import DraftModel
from outrider.pipelines.speculative.drafter import Resources
from outrider.pipelines.speculative.guesser import Guesser
from outrider.platform.errors import InputError
from outrider.platform.flops import flops_per_token
from outrider.platform.loading import ModelPlan, load_model
from outrider.platform.model import Model
from outrider.platform.models.checkpoint import Checkpoint
from outrider.platform.models.decoder import check_native
from outrider.platform.models.head_files import HeadFiles
from outrider.platform.tokenizer import Tokenizer


class PardHead(Head):
    kind = "a PARD model"
    is_model = True

    def __init__(self, files: HeadFiles, target: Checkpoint) -> None:
        super().__init__(files, target)
        self.shape = own = Checkpoint(files.source)
        self.mask_token = files.config["pard_token"]
        if (variant := files.config.get("spd_type", "pard")) != "pard":
            raise InputError(f"{own.name} has spd_type {variant!r}, which is not implemented. Use a plain PARD model.")
        if type(self.mask_token) is not int or not 0 <= self.mask_token < own.vocabulary:
            raise InputError(
                f"The pard_token of {own.name}, {self.mask_token!r}, is not among its {own.vocabulary:,} tokens. "
                "Use the config.json that came with these weights."
            )
        check_native(own, "pard", "Use a PARD model of one of those families.")
        Tokenizer(target).check_drafter(Tokenizer(own))
        self.layers = own.layers
        self.weight_bytes = own.dtype.itemsize * sum(math.prod(shape) for _, shape, _ in own.tensors.values())
        self.flops_per_token = flops_per_token(own)

    @classmethod
    def recognises(cls, files: HeadFiles, target: Checkpoint) -> bool:
        return "pard_token" in files.config

    def load(self, plan: ModelPlan) -> Model:
        return load_model(self.shape, plan)

    def guesser(self, resources: Resources) -> Guesser:
        """It can still guess a token at a time."""
        assert resources.model
        return DraftModel(resources.model, resources.vocabulary)
