"""Helpers for testing a method's drafter alone, without an engine."""

from outrider.pipelines.registry.method import find_method
from outrider.pipelines.speculative.drafter import DrafterContext, Sync
from outrider.platform.sampling.sampler import Sampler
from tests.support.decoders import DRAFT_COST, TARGET_COST, params


def make_drafter(name, model=None, **options):
    method = find_method(name)
    return method.make_drafter(method.configure(options), DrafterContext(257, model, TARGET_COST, DRAFT_COST))


def first_sync(tokens, id=0, prompt_length=0):
    return Sync(id, 0, list(tokens), Sampler(params(), 0, 0, prompt_length), 99, 99)


def propose_after(drafter, tokens, **details):
    return drafter.propose([first_sync(tokens, **details)])[0]


def occurrences(text, pattern):
    return sum(text[at : at + len(pattern)] == pattern for at in range(len(text)))
