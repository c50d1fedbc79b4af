"""Prompt files, as people and programs save them.

Bytes become text (`source`), text becomes rows (`json_rows`, `tables`), and rows become prompts (`layouts`),
with a log's settings and times (`traffic`).
"""

from outrider.platform.prompts.chat import conversation
from outrider.platform.prompts.loader import BUILT_IN, load_prompts
from outrider.platform.prompts.prompt import Prompt, fingerprint, requests_fingerprint, sample

__all__ = ["BUILT_IN", "Prompt", "conversation", "fingerprint", "load_prompts", "requests_fingerprint", "sample"]
