"""`speculative` under each of its other rules, by names that let one bench compare them."""

from functools import partial

from outrider.pipelines.registry.method import Method, register
from outrider.pipelines.speculative.acceptance.block import block_verification
from outrider.pipelines.speculative.acceptance.rejection import rejection_sampling
from outrider.pipelines.speculative.draft_sampling import TOP_K_DEVIATION, SampledDrafter
from outrider.pipelines.speculative.trees.chain import ChainOptions, grow_chain

sampled_chain = partial(
    Method,
    deviations=TOP_K_DEVIATION,
    exactness="same-distribution",
    options=ChainOptions,
    drafter=lambda options, resources: SampledDrafter(resources, partial(grow_chain, options)),
    logits=True,
    draft_model="required",
    any_head=True,
)

register(
    sampled_chain(
        name="rejection-sampling",
        aliases=("speculative-sampling",),
        summary="A small model samples a chain, and each token is accepted with chance p/q.",
        paper="Chen et al., Accelerating Large Language Model Decoding with Speculative Sampling",
        rule=rejection_sampling,
    )
)
register(
    sampled_chain(
        name="block-verification",
        summary="A small model samples a chain, which is judged as a whole and not token by token.",
        paper="Sun et al., Block Verification Accelerates Speculative Decoding",
        rule=block_verification,
    )
)
