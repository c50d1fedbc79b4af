"""Search decoders on tiny models, with scorers that are plain functions."""

from pathlib import Path

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.registry.method import find_method
from tests.support import decoders

A, B, C, NEWLINE, END = 64, 65, 66, 198, 256  # the tiny tokenizer's ids
STEPS = {A: 50.0, B: 50.0, C: 50.0, NEWLINE: 50.0}  # replies of a few short lines
REWARDS = Path(__file__).with_name("rewards.py")


def guided(method, model, draft=None, reward="share_of_a", max_batch=64, settings=None, **options) -> Decoder:
    known = find_method(method).describe_options()
    usual = {name: value for name, value in {"separator": "\n", "speculation": "plain"}.items() if name in known}
    return decoders.decoder(
        method, model, draft, usual | options, max_batch, reward=f"{REWARDS}:{reward}", **(settings or {})
    )


def assert_nothing_held(made):
    client = made.engine_client()
    client.run_engine([])  # which cancels the requests that were aborted
    assert not client.engine.has_work
    for inner in client.engine.context.clients.values():
        assert not inner.has_work and inner.scheduler_stats[:3] == (0, 0, 0)
