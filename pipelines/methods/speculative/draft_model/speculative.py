"""A small model drafts a chain."""

from outrider.pipelines.registry.method import Method, register
from outrider.pipelines.speculative.draft_sampling import rule_needs
from outrider.pipelines.speculative.trees.chain import ChainRuleOptions, make_chain_drafter

register(
    Method(
        name="speculative",
        summary="A small model drafts a chain of tokens.",
        paper="Leviathan et al., Fast Inference from Transformers via Speculative Decoding",
        deviations="A draft token is accepted when it equals the target's own draw under shared noise. Above temperature "
        "0 that accepts a little less, and returns the very text of plain decoding. `rule=rejection` is the paper's.",
        options=ChainRuleOptions,
        drafter=make_chain_drafter,
        draft_model="required",
        any_head=True,
        chains=True,
        tailor=rule_needs,
    )
)
