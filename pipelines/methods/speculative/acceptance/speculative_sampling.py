"""`speculative` under each of its other rules, by names that let one bench compare them."""

from functools import partial

from outrider.pipelines.registry.method import register
from outrider.pipelines.registry.requirements import (
    DRAFT_MODEL_OR_HEAD,
    Requirements,
)
from outrider.pipelines.registry.speculative import (
    SpeculativeMethod,
)
from outrider.pipelines.speculative.draft_sampling import (
    BLOCK_VERIFICATION,
    REJECTION_SAMPLING,
    TOP_K_DEVIATION,
    SampledDrafter,
)
from outrider.pipelines.speculative.trees.chain import ChainOptions, grow_chain

sampled_chain = partial(
    SpeculativeMethod,
    deviations=TOP_K_DEVIATION,
    options=ChainOptions,
    drafter=lambda options, resources: SampledDrafter(resources, partial(grow_chain, options)),
    requires=Requirements(DRAFT_MODEL_OR_HEAD),
)

register(
    sampled_chain(
        name="rejection-sampling",
        aliases=("speculative-sampling",),
        summary="A small model samples a chain, and each token is accepted with chance p/q.",
        paper="Chen et al., Accelerating Large Language Model Decoding with Speculative Sampling",
        rule=REJECTION_SAMPLING,
    )
)
register(
    sampled_chain(
        name="block-verification",
        summary="A small model samples a chain, which is judged as a whole and not token by token.",
        paper="Sun et al., Block Verification Accelerates Speculative Decoding",
        rule=BLOCK_VERIFICATION,
    )
)
