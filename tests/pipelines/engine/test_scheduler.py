"""A long prompt does not stall the replies beside it. The clock here advances by the rows that the models compute."""

from itertools import pairwise

import pytest

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.engine import core, scheduler
from outrider.pipelines.methods.speculative.auto.auto import AutoDrafter
from outrider.pipelines.workers.executor import ExecutorOverrides
from outrider.platform.config import DecoderConfig
from outrider.platform.core.clock import Clock
from tests.support.decoders import drafter_of, fixed_costs, params, worker_of
from tests.support.eagle import LAYERS, RandomEagleHead

ROW_S, MAX_STEP_S = 0.004, 0.2
LONG_PROMPT = [64 + 7 * at % 26 for at in range(1500)]  # letters, which a draft model reads as text too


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
    with Decoder(config, ExecutorOverrides(clock=clock, max_step_s=max_step_s)) as made:
        made.start()
        clock.count(worker_of(made).model, ROW_S)
        if config.draft:
            clock.count(drafter_of(made).expander._model, ROW_S / 4)
        jobs = [([1, 2, 3], params(max_tokens=400)), (LONG_PROMPT, params(max_tokens=12))]
        pieces = list(made.stream(jobs))
    ends = [piece.metrics.end for job, piece in pieces if job == 0]
    outputs = [piece.output for _, piece in sorted(pieces, key=lambda each: each[0]) if piece.output]
    return max(later - earlier for earlier, later in pairwise(ends)), outputs


@pytest.mark.parametrize("method", ["plain", "speculative", "heterogeneous-vocab-sd"])
def test_chunks_shrink_to_keep_a_step_short_and_the_text_stays(tiny, method):
    (usual_gap, usual), (gap, paced) = (beside_a_long_prompt(tiny, method, limit) for limit in (None, MAX_STEP_S))
    assert gap < 1.5 * MAX_STEP_S and usual_gap > 1
    assert [(each.token_ids, each.stats.accepted) for each in paced] == [
        (each.token_ids, each.stats.accepted) for each in usual
    ]


def test_a_step_stays_short_where_only_a_few_tokens_fit_it(tiny):
    assert beside_a_long_prompt(tiny, "plain", 10 * ROW_S)[0] < 12 * ROW_S


@pytest.mark.parametrize(("length", "first_to_start"), [(30, 1), (1400, 0)])
def test_a_prompt_does_not_wait_for_a_much_longer_one(tiny, length, first_to_start):
    config = DecoderConfig(tiny(max_position_embeddings=2048), "plain", threads=1)
    with Decoder(config, ExecutorOverrides(max_step_s=3600)) as made:
        pieces = made.stream([(LONG_PROMPT, params(max_tokens=2)), ([5] * length, params(max_tokens=2))])
        assert next(pieces)[0] == first_to_start


@pytest.mark.parametrize("kind", ["draft model", "EAGLE head"])
def test_auto_catches_up_on_a_long_prompt_in_chunks_only_beside_another_stream(tiny, tmp_path, monkeypatch, kind):
    model = tiny(num_hidden_layers=LAYERS, max_position_embeddings=2048)
    draft = model if kind == "draft model" else RandomEagleHead(3, max_position_embeddings=2048).save(tmp_path)
    rows_by_round, catch_up = [], AutoDrafter._catch_up

    def counted(auto, history):
        is_ready = catch_up(auto, history)
        if history.sampler.prompt_length == 500:  # a draft model that is ready reads the rest of its backlog
            rows_by_round.append(auto.expander.num_pending_tokens(history) if is_ready else 0)
        return is_ready

    monkeypatch.setattr(AutoDrafter, "_catch_up", counted)
    monkeypatch.setattr(AutoDrafter, "_worth_catching_up", lambda auto, trees, pricing: trees)
    long, short = (LONG_PROMPT[:500], params(max_tokens=16)), ([1, 2, 3], params(max_tokens=60))
    with (
        fixed_costs(),
        Decoder(DecoderConfig(model, "auto", draft, threads=1), ExecutorOverrides(max_step_s=3600)) as made,
    ):
        [alone] = made.outputs([long])
        assert rows_by_round[0] >= 500
        rows_by_round.clear()
        made.start()
        _, beside = made.outputs([short, long])
    assert rows_by_round[:2] == [0, 0] and 0 < max(rows_by_round) <= 64 and beside.token_ids == alone.token_ids


def test_a_sample_that_waits_holds_no_copy_of_the_prompt_and_is_not_checked_again(tiny, monkeypatch):
    made, checked = [], []
    monkeypatch.setattr(core, "validate_request", lambda *args: checked.append(args))
    monkeypatch.setattr(scheduler, "Sequence", lambda *args, new=scheduler.Sequence: made.append(args) or new(*args))
    with Decoder(DecoderConfig(tiny(), "plain", max_batch=2, threads=1)) as decoder:
        next(decoder.stream([([1, 2, 3], params(n=64))]))
    assert len(checked) == 1 and len(made) <= 3
