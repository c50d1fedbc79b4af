"""Classic speculative decoding: a draft model drafts a chain."""

from outrider.pipelines.registry.requirements import DRAFT_MODEL_OR_HEAD, Requirements
from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.trees.chain import ChainRuleOptions, make_chain_drafter

register_speculative(
    name="speculative",
    summary="A draft model drafts a chain of tokens.",
    paper="Leviathan et al., Fast Inference from Transformers via Speculative Decoding",
    deviations="A draft token is accepted when it equals the target's own sample under shared noise. Above "
    "temperature 0 that accepts a little less than the paper's rule, but returns exactly the text of plain decoding. "
    "The paper's rule is `rule=rejection`.",
    options=ChainRuleOptions,
    drafter=make_chain_drafter,
    requires=Requirements(DRAFT_MODEL_OR_HEAD, replay="all"),
)
