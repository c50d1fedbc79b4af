"""A draft model with another tokenizer. Its drafts pass through text (the paper's SLEM) or use shared tokens (TLI)."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from outrider.pipelines.registry.requirements import DraftRequirement, Requirements
from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.drafter import Drafter, DrafterContext
from outrider.pipelines.speculative.trees.chain import ChainOptions, grow_chain
from outrider.platform.settings.schema import option


@dataclass(frozen=True)
class Options(ChainOptions):
    """The options of `heterogeneous-vocab-sd`."""

    bridge: Literal["string", "intersection"] = option(
        "string",
        "How a draft reaches the target's vocabulary: `string` tokenizes its text again, and `intersection` drafts "
        "only tokens that both models have",
        search=["string", "intersection"],
    )


def drafter(options: Options, context: DrafterContext) -> Drafter:
    from outrider.pipelines.speculative.drafters.cross_vocab import CrossVocabDrafter  # imports torch

    return CrossVocabDrafter(context, partial(grow_chain, options), options.bridge == "intersection")


register_speculative(
    name="heterogeneous-vocab-sd",
    summary="A draft model with another tokenizer drafts, either through text or with the tokens that both models "
    "have.",
    paper="Timor et al., Accelerating LLM Inference with Lossless Speculative Decoding Algorithms for Heterogeneous "
    "Vocabularies",
    deviations="With `bridge=string` the drafter is greedy at any temperature. Token intersection is verified under "
    "the shared noise. String-level rejection sampling is not implemented.",
    options=Options,
    drafter=drafter,
    requires=Requirements(DraftRequirement(any_tokenizer=True)),
)
