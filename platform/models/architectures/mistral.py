"""Mistral."""

from outrider.platform.models.architectures.llama import Llama


class Mistral(Llama):
    """Llama with one optional sliding window for all the layers."""

    model_type = "mistral"

    def sliding_window(self, layer: int) -> int | None:
        return self.config.sliding_window
