"""A served draft model that learns from its traffic."""

import asyncio
import os
from contextlib import aclosing, closing, contextmanager
from dataclasses import replace

import psutil
import pytest

from outrider.pipelines.decoder import Decoder
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from outrider.platform.kv_cache.isolation import anonymous_salt
from outrider.serve.adapt import AdaptingEngine
from outrider.serve.openai.auth import Authenticator, request_salt
from outrider.serve.settings import ServerSettings
from outrider.tuning.training.online import trainer
from outrider.tuning.training.online.folder import AdaptationFolder, AdaptationState
from outrider.tuning.training.online.requirements import check_can_adapt
from outrider.tuning.training.online.update import UpdateResult
from tests.outrider.serve.test_metrics import drain, instrumented, scrape
from tests.support.decoders import decoder, params, replies, total, worker_of
from tests.support.deployed_server import descendants, is_alive, until

TENANT = Authenticator([], single_tenant=True).tenant("")
SALT = request_salt(TENANT, None, False)
ONE_SUBJECT = {"logit_bias": {64: 100.0}, "max_tokens": 12}  # the replay leaves a bias out, so the draft must learn it


def jobs(numbers, salt=SALT, **changes):
    return [([7, n % 200, n // 200, 9], params(cache_salt=salt, **changes)) for n in numbers]


def answer(backend, jobs):
    pieces = asyncio.run(drain(backend, jobs))
    return [piece.output for piece in sorted(pieces, key=lambda piece: piece.request) if piece.output]


def training_processes():
    return descendants(os.getpid(), "online.process")


@pytest.fixture
def config(tiny, tmp_path):
    return DecoderConfig(tiny(), "speculative", tiny(seed=1), threads=1, adapt_dir=str(tmp_path / "adapt"))


@contextmanager
def adapting(config):
    with closing(AdaptingEngine(Decoder(config), 256, 0, AdaptationFolder(config, "test"))) as engine:
        yield engine


@pytest.mark.slow  # another thread starts its process, so the quick tier cannot skip it then
def test_the_draft_model_learns_while_idle_changes_no_reply_and_survives_a_restart(config):
    async def interrupt(engine, process):
        async with aclosing(engine.stream(jobs([0], "another", max_tokens=1))) as stream:
            await anext(stream)
            until(lambda: process.status() == psutil.STATUS_STOPPED, 5)
            await asyncio.sleep(0.2)
            assert process.status() == psutil.STATUS_STOPPED

    with closing(AdaptationFolder(config, "test")) as folder:
        folder.save_state(AdaptationState(learning_rate=0.02))  # a random model has far to go
    unseen = jobs(range(100, 108), "unseen", max_tokens=12)
    with adapting(config) as engine:
        metrics, backend = instrumented(engine)
        original = worker_of(engine._decoder, "draft").model
        answer(backend, jobs(range(64), **ONE_SUBJECT))
        [process] = until(training_processes)
        asyncio.run(interrupt(engine, process))
        assert scrape(metrics)["outrider:adapt_is_updating", "engine"] == 1
        until(lambda: not engine.stats.adaptation.is_updating)
        after, seen = answer(backend, unseen), scrape(metrics)
        assert worker_of(engine._decoder, "draft").model is not original
        drafts = first_drafts(engine)
        until(lambda: len(list(folder.path.glob("requests/*"))) == engine.stats.adaptation.buffered_requests < 32)
    assert replies(after) == replies(decoder("plain", config.model).outputs(unseen))
    assert seen["outrider:adapt_accepted_updates", "engine"] == 1
    rates = [seen[f"outrider:adapt_{weights}_tokens_per_pass", "engine"] for weights in ("original", "served")]
    assert rates[0] < 1.2 and rates[1] > 2.5 and drafts == {64}
    assert all(not path.stat().st_mode & 0o077 for path in (folder.path, *folder.path.rglob("*")))

    with adapting(config) as engine:
        assert first_drafts(engine) == {64} and engine.stats.adaptation.accepted_updates == 1
    (folder.weights_path(1) / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match="cannot load its stored weights"), adapting(config):
        pass


def first_drafts(engine):
    """The tokens that the engine's drafter proposes for some new requests."""
    drafter, drafted = worker_of(engine._decoder, "draft").drafter, set()

    def propose(syncs, original=drafter.propose):
        trees = original(syncs)
        drafted.update(token for tree in trees for token in tree.tokens[:1])
        return trees

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(drafter, "propose", propose)
        answer(engine, jobs(range(200, 204), "unseen", max_tokens=4))
    return drafted


def test_only_the_single_tenants_unsalted_requests_are_kept(config):
    others = [request_salt(TENANT, "mine", False), request_salt("a key", None, False), anonymous_salt(), None]
    with adapting(config) as engine:
        for salt in others:
            answer(engine, jobs([1], salt))
        assert engine.stats.adaptation.buffered_requests == 0
        [output] = answer(engine, jobs([2]))
    with closing(AdaptationFolder(config, "test")) as folder:
        assert [each.tokens for each in folder.read_requests()] == [[7, 2, 0, 9, *output.token_ids]]


@pytest.mark.slow  # another thread starts its process, so the quick tier cannot skip it then
def test_an_update_that_is_stopped_runs_again_and_one_that_dies_harms_no_request(config):
    with adapting(config) as engine:
        before = answer(engine, jobs(range(64), max_tokens=4))
        [first] = until(training_processes)
    assert not is_alive(first)
    with adapting(config) as engine:
        until(training_processes)[0].kill()
        until(lambda: engine.stats.adaptation.failed_updates == 1)
        assert replies(answer(engine, jobs(range(64), max_tokens=4))) == replies(before)
        assert not engine.stats.adaptation.is_updating


class Worse:
    """In place of the training process: it has written a candidate that takes more passes than the served weights."""

    has_ended = True

    def __init__(self, update, folder):
        update.out.mkdir()
        self.result = lambda: UpdateResult(*([passes] * len(update.held_out) for passes in (3, 3, 4)))
        self.pause = self.close = lambda: None


def test_weights_that_lose_are_dropped_and_the_next_update_waits_for_new_requests(config, monkeypatch):
    monkeypatch.setattr(trainer, "PausableProcess", Worse)
    with adapting(config) as engine:
        original = worker_of(engine._decoder, "draft").model
        for rejected, numbers in enumerate((range(48), range(48, 96)), 1):
            answer(engine, jobs(numbers, max_tokens=4))
            until(lambda: engine.stats.adaptation.rejected_updates >= rejected)  # noqa: B023
        assert worker_of(engine._decoder, "draft").model is original
    with closing(AdaptationFolder(config, "test")) as folder:
        assert (folder.state.weights_version, folder.state.rejected_updates) == (0, 2)
        assert (folder.state.served_tokens_per_pass, folder.state.candidate_tokens_per_pass) == (4 / 3, 1)
        assert folder.state.learning_rate == AdaptationState().learning_rate / 4


def test_weights_that_neither_gain_nor_lose_are_trained_further_on_new_requests_only(config, monkeypatch):
    updates = []

    def unchanged(update, folder):
        updates.append(update)
        assert not update.start or update.start.exists()
        process = Worse(update, folder)
        process.result = lambda: UpdateResult(*3 * [[3] * len(update.held_out)])
        return process

    monkeypatch.setattr(trainer, "PausableProcess", unchanged)
    for rejected, numbers in enumerate((range(48), range(48, 96)), 1):
        with adapting(config) as engine:
            answer(engine, jobs(numbers, max_tokens=4))
            until(lambda: engine.stats.adaptation.rejected_updates >= rejected)  # noqa: B023
    first, second = updates
    assert (first.start, second.start, second.served) == (None, first.out, None)
    assert not {each.key for each in first.training} & {each.key for each in second.training}
    assert second.learning_rate == first.learning_rate and second.out.exists() and not first.out.exists()


def test_a_swap_waits_for_the_running_request_and_keeps_the_targets_prefix_cache(config):
    async def swap_in_mid_reply(engine):
        async with aclosing(engine.stream(long)) as stream:
            await anext(stream)
            await anext(stream)
            engine._install(config.model)  # the target, as its own draft model, is always right
            return [piece.output async for update in stream for _, piece in update if piece.output]

    config, long = replace(config, quantization={"draft": "none"}), jobs([1], max_tokens=200)
    with adapting(config) as engine:
        during, after = asyncio.run(swap_in_mid_reply(engine)), answer(engine, long)
    assert replies(during) == replies(after) and total(after, "cached_tokens") == 3
    assert total(during, "target_passes") > 150 and total(after, "target_passes") == 41


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"options": {"rule": "rejection"}}, "needs an exact method"),
        ({"method": "fuzzy-sd"}, "needs an exact method"),
        ({"method": "plain"}, "plain uses none"),
        ({"method": "prompt-lookup"}, "prompt-lookup uses none"),
        ({"method": "eagle3"}, "eagle3 uses none"),
        ({"method": "heterogeneous-vocab-sd"}, "reads other tokens"),
        ({"method": "auto", "draft": None}, "Name one with --draft"),
        ({"placement": "ray"}, "needs placement: local"),
        ({"device": "cuda"}, "only on a CPU"),
    ],
)
def test_a_decoder_that_cannot_adapt_is_refused(config, changes, problem):
    check_can_adapt(replace(config, adapt=True))
    check_can_adapt(replace(config, **changes))
    with pytest.raises(InputError, match=problem):
        check_can_adapt(replace(config, adapt=True, **changes))


def test_a_server_with_more_than_one_tenant_is_refused():
    args = {"model": "a/b", "draft": "a/c", "adapt": "true"}
    assert ServerSettings.from_args(args | {"single_tenant": "true"}).models[0].decoder.adapt
    with pytest.raises(InputError, match="--single-tenant"):
        ServerSettings.from_args(args)
