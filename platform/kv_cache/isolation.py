"""Isolation in the prefix cache for anonymous requests, whose sender the server cannot identify.

An anonymous request gets its own `cache_salt`, so no drafter carries its text to another request. It still shares the
prefix cache with other anonymous requests, but only in whole blocks of sentences. A prompt that matches part of a
secret block then reuses exactly as much as one that matches none of it, so no count, order or timing reveals the block
a token at a time. Blocks of a fixed length would not do, since padding can move a block's end into the secret.
"""

import hashlib
import re
import secrets
from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from outrider.platform.text.tokenizer import Tokenizer

ANONYMOUS_NAMESPACE = "anonymous"  # the prefix cache's namespace for all anonymous requests
MIN_BLOCK_TOKENS = 32

_ANONYMOUS, _PRIVATE = "outrider-anonymous:", "outrider-private:"
_ENDS_SENTENCE = re.compile("\n|\N{IDEOGRAPHIC FULL STOP}".encode())


def anonymous_salt() -> str:
    """A salt for one request, which shares whole blocks of its prompt with other anonymous requests."""
    return _ANONYMOUS + secrets.token_hex(16)


def private_salt() -> str:
    """A salt for one request, which shares nothing."""
    return _PRIVATE + secrets.token_hex(16)


def is_anonymous(salt: str | None) -> bool:
    return salt is not None and salt.startswith(_ANONYMOUS)


def is_single_use(salt: str | None) -> bool:
    """Whether no later request will have this salt."""
    return salt is not None and salt.startswith((_ANONYMOUS, _PRIVATE))


def block_hashes(prompt: Sequence[int], tokenizer: "Tokenizer") -> dict[int, bytes]:
    """The hash of each block's tokens, by the block's first position.

    A block has at least `MIN_BLOCK_TOKENS`, and runs on to the end of a line, of a sentence or of the prompt.
    """
    hashes, start = {}, 0
    while start < len(prompt):
        places = range(start + MIN_BLOCK_TOKENS, len(prompt))
        end = next((at for at in places if _ends_sentence(prompt[at - 1], prompt[at], tokenizer)), len(prompt))
        hashes[start], start = hashlib.blake2b(array("i", prompt[start:end]), digest_size=16).digest(), end
    return hashes


def _ends_sentence(token: int, following: int, tokenizer: "Tokenizer") -> bool:
    text = tokenizer.token_bytes(token)
    if text.endswith((b".", b"?", b"!")) and tokenizer.token_bytes(following).startswith(b" "):
        return True
    return _ENDS_SENTENCE.search(text) is not None
