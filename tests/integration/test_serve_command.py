"""`outrider serve` on its private Ray. The tests share one server of two replicas, and the last one stops it."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import openai
import psutil
import pytest

from outrider import LLM, SamplingParams
from outrider.cli.serve import bind_port
from tests.support.deployed_server import descendants, is_alive, listening_hosts, outrider_serve, until

KEY = "sk-not-for-the-logs"
ENDLESS = {"model": "tiny", "prompt": "on and on", "max_tokens": 30_000, "ignore_eos": True}
RUNNING, WAITING = "vllm:num_requests_running", "vllm:num_requests_waiting"

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions


@pytest.fixture(scope="module")
def model(tiny):
    return tiny(max_position_embeddings=32_768)


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    config = tmp_path_factory.mktemp("serve") / "best.yaml"
    config.write_text(f"model: {model}\nmethod: prompt-lookup\nmax_batch: 6\n")
    with outrider_serve("--config", config, "--name", "tiny", "--replicas", 2, "--max-queue", 1, key=KEY) as server:
        until(lambda: server.metric("outrider:live_replicas") == [2])
        yield server


def endless(server, stack, **changes):
    return stack.enter_context(closing(server.send("/v1/completions", ENDLESS | {"stream": True} | changes)))


def is_idle(server):
    return not any(server.metric(RUNNING) + server.metric(WAITING) + server.metric("vllm:kv_cache_usage_perc"))


def test_a_reply_is_that_of_the_engine_in_process(server, model):
    with LLM(model, method="plain") as llm:
        [expected] = llm.generate(["one two one two"], SamplingParams(max_tokens=40, temperature=0.8, seed=3))
    request = {"model": "tiny", "prompt": "one two one two", "max_tokens": 40, "temperature": 0.8, "seed": 3}
    client = server.client()
    assert client.completions.create(**request).choices[0].text == expected.text
    assert (
        "".join(chunk.choices[0].text for chunk in client.completions.create(**request, stream=True)) == expected.text
    )
    assert server.announcement == f"Serving tiny at {server.url}\n"
    assert server.stderr() == f"Loading {model}\n"


def test_it_listens_only_on_loopback_and_keeps_its_key_to_itself(server):
    processes = descendants(server.process.pid)
    assert listening_hosts([psutil.Process(server.process.pid), *processes]) == {"127.0.0.1"}
    assert not any(KEY in str(process.environ()) for process in processes)
    with pytest.raises(openai.AuthenticationError):
        server.client("another").models.list()


def test_serves_controller_does_not_load_torch(server):
    """The controller unpickles each replica's metadata, and would import whatever that needs."""
    [controller] = descendants(server.process.pid, "ServeController")
    assert not any("libtorch" in region.path for region in controller.memory_maps())


def test_a_prompt_goes_to_the_replica_that_has_its_prefix(server):
    def cached(prompt):
        before = sum(server.metric("vllm:prefix_cache_hits_total"))
        server.client().completions.create(model="tiny", prompt=prompt, max_tokens=1, extra_body={"cache_salt": "s"})
        return sum(server.metric("vllm:prefix_cache_hits_total")) - before

    with ExitStack() as stack:
        endless(server, stack).getresponse()  # so that a prompt that neither has seen goes to the other
        assert cached("b" * 100) == 0
    until(lambda: is_idle(server))
    assert cached("a" * 100) == 0
    assert [cached(letter * 100 + " and more") for letter in "baba"] == [100, 100, 108, 108]


def test_every_sample_gets_the_scores_of_a_prompt_that_the_replica_sends_once(server):
    fields = {"model": "tiny", "prompt": "one two", "echo": True, "logprobs": 1, "max_tokens": 1, "n": 3}
    create = server.client().completions.create
    choices = [*create(**fields).choices, *(chunk.choices[0] for chunk in create(**fields, stream=True))]
    [scores] = {tuple(choice.logprobs.token_logprobs[:-1]) for choice in choices}
    assert len(choices) == 6 and scores[0] is None and len(scores) == len("one two") and max(scores[1:]) < 0


def test_excess_load_is_shed_and_disconnects_free_everything(server):
    with ExitStack() as stack:
        for n in range(14):  # running and queued, streamed and not. None of them reads
            endless(server, stack, stream=n % 2 == 0)
        until(lambda: server.metric(RUNNING) == [6, 6] and server.metric(WAITING) == [1, 1])
        with pytest.raises(openai.RateLimitError):
            server.client().completions.create(model="tiny", prompt="one more")
        assert server.status("/health") == 200
    until(lambda: is_idle(server), 10)
    assert server.metric("outrider:requests_cancelled_total")[0] >= 14


def test_a_killed_replica_fails_its_clients_and_is_replaced(server):
    victim, survivor = descendants(server.process.pid, "ServeReplica")
    request = {"model": "tiny", "prompt": "on", "max_tokens": 3000, "extra_body": {"ignore_eos": True}, "stream": True}
    streams = [server.client().completions.create(**request) for _ in range(2)]  # one on each
    victim.kill()
    assert sorted(map(_ending, streams)) == ["The replica that had this request is gone. Send it again.", "length"]
    assert server.client().completions.create(model="tiny", prompt="meanwhile", max_tokens=2).choices
    until(lambda: server.metric("outrider:live_replicas") == [2])
    assert is_alive(survivor) and "is lost" in server.stderr()


def _ending(stream):
    try:
        return list(stream)[-1].choices[0].finish_reason
    except openai.APIError as error:
        return error.message


def test_a_signal_to_the_group_lets_replies_finish_and_leaves_nothing(server):
    until(lambda: is_idle(server))
    processes, replicas = descendants(server.process.pid), descendants(server.process.pid, "ServeReplica")
    [folder] = [Path(each.cmdline()[-1]) for each in descendants(server.process.pid, "reaper.py")]
    reply = server.send("/v1/completions", ENDLESS | {"max_tokens": 3000, "stream": True}).getresponse()
    for replica in replicas:
        replica.suspend()
    assert sum(server.metric("vllm:request_success_total")) and folder.exists()
    os.killpg(server.process.pid, signal.SIGTERM)
    until(lambda: server.status("/health") is None)
    assert server.process.poll() is None
    for replica in replicas:
        replica.resume()
    events = reply.read().decode()
    assert '"length"' in events and events.endswith("data: [DONE]\n\n")
    assert server.process.wait(60) == 0
    until(lambda: not any(map(is_alive, processes)), 10)
    assert not folder.exists() and KEY not in server.stderr() and "Traceback" not in server.stderr()
    bind_port("127.0.0.1", server.port).close()  # though the server was the first to close its connections


def test_a_port_in_use_is_one_line(model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = [sys.executable, "-m", "outrider", "serve", "--model", model, "--port", str(port)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    [line] = result.stderr.splitlines()
    assert result.returncode == 2 and f"port {port}: Address already in use" in line
