"""What one request may bring. The queue's limit is the backend's, and a prompt's is the model's window."""

from dataclasses import dataclass

from outrider.platform.core.errors import InputError
from outrider.platform.settings.schema import Checked, option


@dataclass(frozen=True, kw_only=True)
class RequestLimits(Checked):
    body_bytes: int = option(8 << 20, "The size of a request", low=1)
    n: int = option(128, "Samples for each prompt", low=1, high=4096)
    choices: int = option(1024, "Prompts in a request, times n", low=1)
    characters_per_token: int = option(32, "Text longer than this times the window is refused unread", low=1)
    nesting: int = option(64, "Levels of JSON in a request, its schemas included", low=8, high=128)
    json_values: int = option(200_000, "JSON values in any one field but prompt, such as messages or tools", low=1)
    logit_bias: int = option(1024, "Tokens with a bias", low=1)
    tools: int = option(128, "Functions on offer", low=1)
    schema_bytes: int = option(256 << 10, "The schemas of a request together", low=1)
    schema_properties: int = option(2000, "Properties in those schemas", low=1)
    schema_pattern_properties: int = option(128, "patternProperties in those schemas", low=1)
    schema_depth: int = option(1000, "The levels at which a schema's distinct references lie, added up", low=1)

    def check(self, limit: str, amount: int, what: str, param: str) -> None:
        """Refuses an amount over the named limit. `what` starts the message, with {} for the amount."""
        if amount > (most := getattr(self, limit)):
            problem = what.format(f"{amount:,}")
            raise InputError(f"{problem}, over this server's limit of {most:,} (limits.{limit}).", key=(param,))

    def check_json(self, name: str, value: object) -> None:
        """Refuses a field with too many values or levels. Each level is counted before its items are looked at."""
        level, values, depth = [value], 0, 1
        while containers := [item for item in level if isinstance(item, dict | list)]:
            values, depth = values + sum(map(len, containers)), depth + 1
            self.check("json_values", values, f"{name} has at least {{}} JSON values", name)
            self.check("nesting", depth, "The request has at least {} levels of JSON", name)
            level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]


DEFAULT_LIMITS = RequestLimits()


class ContextOverflowError(InputError):
    """A prompt leaves no room in the model's window for a reply."""


def context_overflow_error(window: int, length: int, unit: str = "tokens") -> ContextOverflowError:
    """Clients such as LiteLLM recognise this error by OpenAI's first sentence, and some read its plain digits."""
    return ContextOverflowError(
        f"This model's maximum context length is {window} tokens. However, the prompt has {length} {unit}, "
        "and the reply needs room too. Shorten the prompt."
    )
