"""The real server, in processes of its own.

with outrider_serve("--model", folder) as server:
    server.client().completions.create(...)
"""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import psutil
from openai import OpenAI
from prometheus_client.parser import text_string_to_metric_families

BIN = Path(sys.executable).parent


def until(condition, seconds=120):
    """Waits for the condition's first true value. A long wait polls less often, since polls take the server's time."""
    start = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - start
        assert waited < seconds, "it did not happen in time"
        time.sleep(min(0.5, 0.05 + waited / 20))
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def descendants(pid, title=""):
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            if title in " ".join(process.cmdline()) and is_alive(process):
                found.append(process)
    return found


def listening_hosts(processes):
    sockets = [each for process in processes if is_alive(process) for each in process.net_connections()]
    return {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == psutil.CONN_LISTEN}


class Endpoint:
    def __init__(self, port, key=None):
        self.port, self.key, self.url = port, key, f"http://127.0.0.1:{port}"

    def client(self, key=None):
        return OpenAI(base_url=f"{self.url}/v1", api_key=key or self.key or "none", max_retries=0, timeout=120)

    def send(self, path, body=None):
        """Sends a request, and returns the connection with its reply still unread."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"}
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        return connection

    def status(self, path):
        with suppress(OSError), self.send(path).getresponse() as reply:
            return reply.status

    def metric(self, name, **labels):
        """The values of the metric's series that have these labels."""
        with self.send("/metrics").getresponse() as reply:
            samples = [
                each for family in text_string_to_metric_families(reply.read().decode()) for each in family.samples
            ]
        return [each.value for each in samples if each.name == name and labels.items() <= each.labels.items()]


class ServerProcess(Endpoint):
    def __init__(self, process, errors, key):
        self.process, self._errors = process, errors
        self.announcement = process.stdout.readline()
        port = re.search(r":(\d+)$", self.announcement)
        assert port, self.stderr()
        super().__init__(int(port[1]), key)

    def stderr(self):
        return self._errors.read_text()


@contextmanager
def outrider_serve(*flags, key=None, environment=None):
    """Yields the server once it is ready. The server leads a process group of its own, as it would in a shell."""
    variables = os.environ | (environment or {}) | ({"OUTRIDER_API_KEY": key} if key else {})
    command = [sys.executable, "-m", "outrider", "serve", "--port", "0", *map(str, flags)]
    with (
        tempfile.NamedTemporaryFile() as errors,
        subprocess.Popen(
            command, env=variables, stdout=subprocess.PIPE, stderr=errors, text=True, start_new_session=True
        ) as process,
    ):
        try:
            yield ServerProcess(process, Path(errors.name), key)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()
