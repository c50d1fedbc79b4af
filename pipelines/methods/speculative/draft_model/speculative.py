"""A small model drafts a chain."""

from outrider.pipelines.registry.method import register
from outrider.pipelines.registry.requirements import DRAFT_MODEL_OR_HEAD, Requirements
from outrider.pipelines.registry.speculative import SpeculativeMethod
from outrider.pipelines.speculative.draft_sampling import chosen_rule
from outrider.pipelines.speculative.trees.chain import ChainRuleOptions, make_chain_drafter

register(
    SpeculativeMethod(
        name="speculative",
        summary="A small model drafts a chain of tokens.",
        paper="Leviathan et al., Fast Inference from Transformers via Speculative Decoding",
        deviations="A draft token is accepted when it equals the target's own draw under shared noise. Above temperature "
        "0 that accepts a little less, and returns the very text of plain decoding. `rule=rejection` is the paper's.",
        options=ChainRuleOptions,
        drafter=make_chain_drafter,
        rule=chosen_rule,
        requires=Requirements(DRAFT_MODEL_OR_HEAD, replay="all"),
    )
)
