"""A long prompt does not stall the replies beside it. The clock here advances by the rows that the models compute."""

from itertools import pairwise

import pytest

from outrider.pipelines import engine
from outrider.pipelines.decoder import Decoder
from outrider.pipelines.fleet import Rigging
from outrider.platform.clock import Clock
from outrider.platform.config import DecoderConfig
from tests.contract.rig import drafter_of, host, params

ROW_S, MAX_STEP_S = 0.004, 0.2
LONG_PROMPT = [7 * at % 251 for at in range(1500)]


class RowClock(Clock):
    seconds = 0.0

    def now(self):
        return self.seconds

    def count(self, model, row_s):
        run = model.run

        def timed(segments):
            self.seconds += row_s * sum(map(len, segments))
            return run(segments)

        model.run = timed


def beside_a_long_prompt(tiny, method, max_step_s):
    """The longest gap in a short prompt's reply, and both outputs."""
    model, clock = tiny(max_position_embeddings=2048), RowClock()
    config = DecoderConfig(model, method, None if method == "plain" else model, threads=1)
    with Decoder(config, Rigging(clock=clock, max_step_s=max_step_s)) as made:
        made.start()
        clock.count(host(made).model, ROW_S)
        if config.draft:
            clock.count(drafter_of(made).model._model, ROW_S / 4)
        jobs = [([1, 2, 3], params(max_tokens=400)), (LONG_PROMPT, params(max_tokens=12))]
        pieces = list(made.stream(jobs))
    ends = [piece.beat.end for job, piece in pieces if job == 0]
    outputs = [piece.output for _, piece in sorted(pieces, key=lambda each: each[0]) if piece.output]
    return max(later - earlier for earlier, later in pairwise(ends)), outputs


@pytest.mark.parametrize("method", ["plain", "speculative"])
def test_chunks_shrink_to_keep_a_step_short_and_the_text_stays(tiny, method):
    (usual_gap, usual), (gap, paced) = (beside_a_long_prompt(tiny, method, limit) for limit in (None, MAX_STEP_S))
    assert gap < 1.5 * MAX_STEP_S and usual_gap > 1
    assert [(each.token_ids, each.stats.accepted) for each in paced] == [
        (each.token_ids, each.stats.accepted) for each in usual
    ]


def test_a_sample_that_waits_holds_no_copy_of_the_prompt_and_is_not_checked_again(tiny, monkeypatch):
    made, checked = [], []
    monkeypatch.setattr(engine, "check_request", lambda *args: checked.append(args))
    monkeypatch.setattr(engine, "Sequence", lambda *args, new=engine.Sequence: made.append(args) or new(*args))
    with Decoder(DecoderConfig(tiny(), "plain", max_batch=2, threads=1)) as decoder:
        next(decoder.stream([([1, 2, 3], params(n=64))]))
    assert len(checked) == 1 and len(made) <= 3
