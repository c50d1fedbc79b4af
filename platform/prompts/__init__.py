"""Prompt files, as people and programs save them.

`loader` drives three stages. Bytes become text (`source`), text becomes rows (`json_rows`, `tables`), and rows become
prompts (`layouts`). A prompt keeps a log's settings and times (`log_fields`), its request (`request_bodies`,
`conversions`), or a trace's lengths (`length_traces`).
"""

from outrider.platform.prompts.limits import checked_messages
from outrider.platform.prompts.loader import BUILT_IN, PromptFile, load_prompts, read_prompt_file
from outrider.platform.prompts.prompt import Prompt, fingerprint, requests_fingerprint, sample_prompts

__all__ = [
    "BUILT_IN",
    "Prompt",
    "PromptFile",
    "checked_messages",
    "fingerprint",
    "load_prompts",
    "read_prompt_file",
    "requests_fingerprint",
    "sample_prompts",
]
