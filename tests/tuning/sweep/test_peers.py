"""Peers in a sweep. transformers is the real one, and llama.cpp is a stand-in that speaks `llama-server`'s protocol."""

import sys
import time
from dataclasses import replace
from itertools import count
from unittest.mock import Mock

import pytest
import torch

from outrider import InputError
from outrider.dashboards import terminal
from outrider.dashboards.report.charts import ReportCharts
from outrider.platform.core.errors import OutriderError
from outrider.tuning.bench.peers import LOCATION_VARIABLES, llama_cpp, open_peer
from outrider.tuning.results import files
from outrider.tuning.sweep import peers, run
from outrider.tuning.sweep.config import read_sweep
from outrider.tuning.sweep.peers import PeerRun, plan_peer_runs, run_peers
from outrider.tuning.sweep.worker import SweepWorker
from tests.support.gguf_files import write_gguf
from tests.tuning.bench.test_openvino import config_for
from tests.tuning.bench.test_peers import children

# It claims a million tokens a second, and names its model as its version.
SERVER = """
import json, sys
from http.server import BaseHTTPRequestHandler, HTTPServer

class Handler(BaseHTTPRequestHandler):
    def send(self, text):
        self.send_response(200), self.end_headers(), self.wfile.write(text.encode())

    def do_GET(self):
        self.send("llamacpp:n_decode_total 0" if self.path == "/metrics" else json.dumps({"build_info": sys.argv[2]}))

    def do_POST(self):
        count = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["n_predict"]
        self.send(json.dumps({"tokens": [3] * count, "timings": {"prompt_ms": 1, "predicted_ms": (count - 1) / 1e3}}))

server = HTTPServer(("127.0.0.1", 0), Handler)
print(f"listening on http://127.0.0.1:{server.server_port}", flush=True)
server.serve_forever()
"""


@pytest.fixture(autouse=True)
def nothing_installed(monkeypatch):
    for variable in LOCATION_VARIABLES.values():
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("OUTRIDER_TRANSFORMERS_DTYPE", "float32")


@pytest.fixture
def install_llama_cpp(tmp_path, monkeypatch):
    def install(server=SERVER, converter="raise SystemExit('no such architecture')"):
        (programs := tmp_path / "llama.cpp/build/bin").mkdir(parents=True)
        for name in ("server", "bench", "quantize"):
            (programs / f"llama-{name}").write_text(f"#!{sys.executable} -I\n{server}")
            (programs / f"llama-{name}").chmod(0o755)
        (tmp_path / "llama.cpp/convert_hf_to_gguf.py").write_text(converter)
        monkeypatch.setenv("LLAMA_CPP_DIR", str(tmp_path / "llama.cpp"))
        monkeypatch.setattr(llama_cpp, "find_spec", Mock())  # this converter needs no sentencepiece

    return install


def test_a_peer_on_a_gguf_file_has_that_files_kl_and_cannot_win(
    tune, tiny, tmp_path, install_llama_cpp, capsys, caplog
):
    install_llama_cpp()
    file, before = write_gguf(tiny(), tmp_path / "q8.gguf", ggml_type="Q8_0"), children()
    decoder = {"model": tiny(dtype=torch.bfloat16), "threads": 1}
    space = {"decoder": {"quantization": {"target": ["none"]}}}
    results = tune(decoder=decoder, methods=["plain"], space=space, max_kl=9, quantized=[file], repeats=1)

    assert [peer.row.method for peer in results.peers] == ["llama.cpp (q8.gguf)", "llama.cpp-lookup (q8.gguf)"]
    [kl] = (trial.figures["mean_kl"] for trial in results.trials if trial.settings == {"model": file})
    for peer in results.peers:
        assert (peer.row.mean_kl, peer.row.tokens_per_s) == (kl, pytest.approx(1e6)) and peer.row.speedup > 1
        assert peer.settings.startswith(f"llama.cpp {file},") and peer.prompts == 2
    assert results.best["method"] == "plain" and not any("llama" in row.method for row in results.final.rows)
    [note] = (note for note in results.advice if "peer" in note)  # the unchanged model needs the converter
    assert note.startswith("The peer llama.cpp was not measured") and note.endswith(" to bf16.")
    assert "no such architecture" in caplog.text
    assert children() == before and files.read_results(tmp_path / "out").peers == results.peers

    kl_panel = ReportCharts(results).draw()["precision"]
    assert [kl, pytest.approx(1e6)] in [list(line.get_xydata()[0]) for line in kl_panel.lines]
    terminal.show_results(results)
    assert "Peers:      llama.cpp" in capsys.readouterr().out


def test_a_peer_answers_the_prompts_that_fit_its_time(sweep_file, monkeypatch):
    worker, transformers = SweepWorker(read_sweep(sweep_file(replay=False))), PeerRun("transformers", {})
    whole = worker.measure_peer(transformers)
    assert [(peer.prompts, peer.row.agreement, peer.row.mean_kl) for peer in whole] == [(2, 1, None)] * 3

    # Each request takes one tick. Plain and three variants warm up, and then answer each prompt.
    monkeypatch.setattr(peers, "time", Mock(monotonic=count(1).__next__))
    assert [peer.prompts for peer in worker.measure_peer(transformers, deadline=10)] == [1] * 3
    with pytest.raises(OutriderError, match="time ran out"):
        worker.measure_peer(transformers, deadline=10)


@pytest.mark.parametrize(
    ("changes", "planned", "cause"),
    [
        ({}, [], None),
        ({"max_kl": 1}, ["llama.cpp"], None),
        ({"max_kl": 1, "peers": []}, [], None),
        ({"peers": ["openvino", "transformers"]}, ["transformers"], "install_openvino"),
        ({"max_kl": 1, "concurrency": 2}, [], "one request at a time"),
        ({"max_kl": 1, "sampling": {"temperature": 1}}, [], "Drop temperature"),
    ],
)
def test_a_peer_that_cannot_run_costs_a_note(sweep_file, install_llama_cpp, changes, planned, cause):
    install_llama_cpp()
    runs, notes = plan_peer_runs(sweep := read_sweep(sweep_file(**changes)), run.open_decoder(sweep))
    assert [each.name for each in runs] == planned
    assert [cause in note for note in notes] == ([True] if cause else [])


def test_the_flag_names_the_peers_and_a_wrong_name_is_refused(cli, sweep_file, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"Did you mean 'llama\.cpp'"):
        read_sweep(sweep_file(peers=["llamacpp"]))
    monkeypatch.setattr(run, "run_sweep", run_sweep := Mock(side_effect=InputError("Not run.")))
    for flag, names in (("none", []), ("openvino,transformers", ["openvino", "transformers"])):
        cli("tune", sweep_file(peers=["llama.cpp"]), "--peers", flag, "--out", tmp_path / "out")
        assert run_sweep.call_args.args[0].settings.peers == names


def test_peers_share_the_time_and_none_starts_after_it(monkeypatch):
    monkeypatch.setattr(peers, "time", Mock(monotonic=Mock(side_effect=[0, 10, 90])))
    measure = Mock(side_effect=[MemoryError("no room"), []])
    _, notes = run_peers([PeerRun(name, {}) for name in "abc"], measure, [], deadline=90)
    assert [call.args[1] for call in measure.call_args_list] == [30, 50]
    assert len(notes) == 2 and "a was not measured: MemoryError" in notes[0] and "time ran out" in notes[1]


@pytest.mark.parametrize(("peer", "step"), [("llama.cpp", "convert"), ("llama.cpp", "start"), ("openvino", "export")])
def test_a_slow_start_is_ended_at_the_deadline(tiny, tmp_path, install_llama_cpp, monkeypatch, peer, step):
    install_llama_cpp(server="import time; time.sleep(600)", converter="import time; time.sleep(600)")
    (python := tmp_path / "python").write_text('#!/bin/sh\n[ "$2" = -c ] && echo 1 2 3 && exit\nexec sleep 600\n')
    python.chmod(0o755)
    monkeypatch.setenv("OUTRIDER_OPENVINO_PYTHON", str(python))
    config, before = config_for(python if step == "start" else tmp_path / tiny()), children()  # a file is not converted
    with pytest.raises(OutriderError, match=f"could not {step} .* in the time left"):
        open_peer(peer, replace(config, deadline=time.monotonic() + 0.2))
    assert children() == before
