"""A draft model with another tokenizer, bridged by text (the paper's SLEM) or by the tokens that both have (TLI)."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from outrider.pipelines.registry.method import register
from outrider.pipelines.registry.requirements import (
    DraftRequirement,
    Requirements,
)
from outrider.pipelines.registry.speculative import (
    SpeculativeMethod,
)
from outrider.pipelines.speculative.drafter import Drafter, DrafterContext
from outrider.pipelines.speculative.trees.chain import ChainOptions, grow_chain
from outrider.platform.settings.schema import option


@dataclass(frozen=True)
class Options(ChainOptions):
    bridge: Literal["string", "intersection"] = option(
        "string", "Encode the draft's text again, or draft only shared tokens", search=["string", "intersection"]
    )


def drafter(options: Options, resources: DrafterContext) -> Drafter:
    from outrider.pipelines.speculative.drafters.cross_vocab import CrossVocabDrafter  # it imports torch

    return CrossVocabDrafter(resources, partial(grow_chain, options), options.bridge == "intersection")


register(
    SpeculativeMethod(
        name="heterogeneous-vocab-sd",
        summary="A small model with another tokenizer drafts, through text or through the tokens that both have.",
        paper="Timor et al., Accelerating LLM Inference with Lossless Speculative Decoding Algorithms for "
        "Heterogeneous Vocabularies",
        deviations="Through text, the drafter is greedy at any temperature. Token intersection is verified under the "
        "shared noise. String-level rejection sampling is not implemented.",
        options=Options,
        drafter=drafter,
        requires=Requirements(DraftRequirement(any_tokenizer=True)),
    )
)
