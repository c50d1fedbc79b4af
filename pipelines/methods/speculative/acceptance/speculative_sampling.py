"""The method `speculative` with rejection sampling and with block verification, under names of their own."""

from functools import partial

from outrider.pipelines.registry.requirements import DRAFT_MODEL_OR_HEAD, Requirements
from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.acceptance.block import BLOCK_VERIFICATION
from outrider.pipelines.speculative.acceptance.rejection import REJECTION_SAMPLING
from outrider.pipelines.speculative.draft_sampling import TOP_K_DEVIATION
from outrider.pipelines.speculative.trees.chain import ChainOptions, make_chain_drafter

register_sampled_chain = partial(
    register_speculative,
    deviations=TOP_K_DEVIATION,
    options=ChainOptions,
    drafter=make_chain_drafter,
    requires=Requirements(DRAFT_MODEL_OR_HEAD),
)

register_sampled_chain(
    name="rejection-sampling",
    aliases=("speculative-sampling",),
    summary="A draft model samples a chain, and each token is accepted with probability min(1, p/q).",
    paper="Chen et al., Accelerating Large Language Model Decoding with Speculative Sampling",
    rule=REJECTION_SAMPLING,
)
register_sampled_chain(
    name="block-verification",
    summary="A draft model samples a chain, which is judged as a whole and not token by token.",
    paper="Sun et al., Block Verification Accelerates Speculative Decoding",
    rule=BLOCK_VERIFICATION,
)
