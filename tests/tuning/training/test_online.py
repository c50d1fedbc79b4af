"""The parts of online training: the buffer, the folder, the replay and the pausable process."""

import json
import os
import signal
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial

import psutil
import pytest

from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError, OutriderError
from outrider.tuning.training.online.buffer import MAX_HELD_OUT, MAX_TRAINING, ReplayBuffer, ServedRequest
from outrider.tuning.training.online.folder import AdaptationFolder, AdaptationState
from outrider.tuning.training.online.process import PausableProcess
from outrider.tuning.training.online.replay import is_gain, replay_passes
from tests.support.decoders import PROMPTS, UNQUANTISED, decoder, params
from tests.support.deployed_server import is_alive, until


def request(prompt, reply=(1, 2)):
    return ServedRequest([*prompt, *reply], len(prompt), 0, 0, 0.0, 0, 1.0, 0.0)


@pytest.fixture
def config(tiny, tmp_path):
    return DecoderConfig(tiny(), draft=tiny(blur=0.03), adapt_dir=str(tmp_path / "adapt"))


def test_the_buffer_keeps_the_newest_requests_and_each_prompt_on_one_side():
    buffer, requests = ReplayBuffer(), [request([n], [reply, 0]) for n in range(400) for reply in (1, 2)]
    assert all(map(buffer.add, requests)) and not buffer.add(requests[-1])
    assert list(buffer.training.values()) == [each for each in requests if not each.is_held_out][-MAX_TRAINING:]
    assert list(buffer.held_out.values()) == [each for each in requests if each.is_held_out][-MAX_HELD_OUT:]
    assert (len(buffer.training), len(buffer.held_out)) == (MAX_TRAINING, MAX_HELD_OUT)
    assert [each.is_held_out for each in requests[::2]] == [each.is_held_out for each in requests[1::2]]


def test_a_long_request_is_cut_and_one_with_no_room_for_a_draft_is_left_out(tiny):
    [output] = decoder("plain", tiny()).outputs([job := (PROMPTS[2], params())])
    assert ServedRequest.of(job, output, 15).tokens == PROMPTS[2] + output.token_ids[:4]
    assert ServedRequest.of(job, output, 12) is ServedRequest.of(job, output, 5) is None


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "top_k": 20, "n": 2}])
def test_the_replay_counts_the_passes_that_the_engine_took(tiny, config, sampling):
    made, requests, passes = decoder("speculative", config.model, config.draft), [], []
    for job in [(prompt, params(max_tokens=48, **sampling)) for prompt in PROMPTS]:
        for output in made.outputs([job]):
            requests.append(ServedRequest.of(job, output, 2048))
            passes.append(output.stats.target_passes)
    assert replay_passes(replace(config, quantization=UNQUANTISED, threads=1), requests) == passes
    assert 11 * len(passes) < sum(passes) < 40 * len(passes), "some drafts must be accepted, and some rejected"


def test_only_a_clear_saving_is_a_gain():
    assert is_gain([20] * 8, [18, 19, 17, 20, 18, 19, 21, 18])
    assert not is_gain([20] * 8, [20] * 8) and not is_gain([20] * 8, [21] * 8)
    assert not is_gain([20] * 8, [10, 28, 12, 26, 14, 24, 16, 22]), "it is within the spread"
    assert not is_gain([200] * 8, [199] * 8), "it is certain, and too small"


def test_a_folder_gives_back_its_requests_in_order_and_drops_what_a_kill_left(config):
    requests = [request([n]) for n in range(12)]
    with closing(AdaptationFolder(config, "a")) as folder:
        folder.save_requests({each.key: each for each in requests[:6]})
        folder.save_requests({each.key: each for each in requests[2:]})
        folder.weights_path(1).mkdir()
        folder.save_state(AdaptationState(weights_version=1))
        folder.weights_path(2).mkdir()
        (folder.path / "requests" / f"99-{'0' * 16}.partial").write_text('{"version": 1, "req')
    with closing(AdaptationFolder(config, "a")) as folder:
        assert folder.read_requests() == requests[2:] and len(list((folder.path / "requests").iterdir())) == 10
        assert list(folder.path.glob("weights-*")) == [folder.weights_path(folder.state.weights_version)]


def test_running_replicas_and_different_deployments_never_share_a_folder(config):
    def path_of(config, deployment):
        with closing(AdaptationFolder(config, deployment)) as folder:
            return folder.path

    with closing(AdaptationFolder(config, "a")) as first:
        assert path_of(config, "a") != first.path
    default = replace(config, adapt_dir=None)
    assert path_of(default, "a") == path_of(default, "a") != path_of(default, "b")


def test_a_folder_of_other_models_or_a_newer_release_is_refused(tiny, config):
    with closing(AdaptationFolder(config, "a")) as folder:
        state = folder.path / "state.json"
    with pytest.raises(InputError, match="made for another draft"):
        AdaptationFolder(replace(config, draft=tiny()), "a")
    for text, problem in [(json.dumps({"version": 2}), "Upgrade outrider"), ("{", "is damaged")]:
        state.write_text(text)
        with pytest.raises(InputError, match=problem):
            AdaptationFolder(config, "a")
    with pytest.raises(InputError, match="Set adapt_dir"):
        AdaptationFolder(replace(config, adapt_dir=str(state)), "a")


@pytest.mark.parametrize(
    ("stored", "problem"),
    [
        ({"weights_version": 3.0}, None),
        ({"weights_version": "3"}, None),
        ({}, "is damaged"),
        ({"weights_version": 3, "learning_rate": float("nan")}, "is damaged"),
        ({"weights_version": 2}, "names weights-2, which is missing"),
    ],
)
def test_an_edited_state_never_costs_the_accepted_weights(config, stored, problem):
    with closing(AdaptationFolder(config, "a")) as folder:
        folder.weights_path(3).mkdir()
        path = folder.path / "state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"state": stored}))
    if problem:
        with pytest.raises(InputError, match=problem):
            AdaptationFolder(config, "a")
    else:
        with closing(AdaptationFolder(config, "a")) as folder:
            assert folder.state == AdaptationState(weights_version=3)
    assert folder.weights_path(3).is_dir()


def test_a_relative_adapt_dir_is_beside_its_decoder_file(tmp_path):
    (tmp_path / "decoder.yaml").write_text("model: a/b\nadapt: true\nadapt_dir: learned\n")
    assert DecoderConfig.read(tmp_path / "decoder.yaml").adapt_dir == str(tmp_path / "learned")


def test_a_process_returns_its_value_or_says_how_it_ended(tmp_path):
    with closing(PausableProcess(partial(pow, 2, 5), tmp_path)) as process:
        assert process.result() == 32
    with closing(PausableProcess(partial(os._exit, 3), tmp_path)) as process, pytest.raises(OutriderError, match="3"):
        process.result()


def test_a_paused_process_ends_when_its_parent_is_killed(tmp_path):
    program = (
        "import functools, sys, time; from outrider.tuning.training.online.process import PausableProcess;"
        "child = PausableProcess(functools.partial(time.sleep, 60), sys.argv[1]); child.pause();"
        "print(child.pid, flush=True); time.sleep(60)"
    )
    with subprocess.Popen([sys.executable, "-c", program, tmp_path], stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        until(lambda: child.status() == psutil.STATUS_STOPPED)
        parent.send_signal(signal.SIGKILL)
    until(lambda: not is_alive(child), 20)
