"""Prompt lookup: copy what followed the earliest occurrence of the longest recent n-gram."""

from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.retrieval.prompt_lookup import PromptLookupDrafter, PromptLookupOptions

register_speculative(
    name="prompt-lookup",
    summary="Copies a continuation from earlier in the prompt or the reply.",
    paper="Saxena, Prompt Lookup Decoding",
    deviations="A match near the end of the text gives a short draft, whereas the author's code tries a shorter "
    "n-gram. Spec-Bench's settings are `draft_length=10 short_copies=false`.",
    options=PromptLookupOptions,
    drafter=PromptLookupDrafter,
)
