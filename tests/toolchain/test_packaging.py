"""The package as users get it: built, installed somewhere else, and run away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import tomllib

import pytest

from outrider import LLM, SamplingParams, __version__
from outrider.platform.backends.cpu.bindings import FLAGS
from tests.support.paths import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def run(*command, cwd=None, **variables):
    inherited = {key: value for key, value in os.environ.items() if key != "OUTRIDER_KERNELS"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=inherited | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


@pytest.fixture
def clone(tmp_path):
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        pytest.skip("not a git checkout")
    run("git", "clone", "--quiet", ROOT, tmp_path / "clone")
    return tmp_path / "clone"


def install_and_check(source, folder, model, **variables):
    """Installs `source` alone into a folder, and runs `outrider check` from there with no compiler at hand."""
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-compile",
        "--target",
        folder / "site",
        source,
        **variables,
    )
    away = {"cwd": folder, "PYTHONPATH": str(folder / "site"), "CC": "false", "OUTRIDER_CACHE": str(folder / "cache")}
    script = (
        "import sys, outrider, jinja2\n"
        f"assert outrider.__file__.startswith({str(folder)!r})\n"
        "jinja2.PackageLoader('outrider.dashboards').get_source(None, 'report.html')\n"
        "from outrider.cli import main; main()"
    )
    flags = ["--model", model, "--method", "plain", "--json"]
    checked = run(sys.executable, "-c", script, "check", *flags, **away)
    reply = run(sys.executable, "-c", script, "generate", "hello", "--raw", "--max-tokens", 8, *flags, **away)
    with LLM(model, method="plain") as llm:
        assert (
            json.loads(reply.stdout)["token_ids"] == llm.generate(["hello"], SamplingParams(max_tokens=8))[0].token_ids
        )
    return json.loads(checked.stdout)["models"][0]["backend"], checked.stderr


def test_a_wheel_built_from_the_source_package_has_the_kernels(clone, tmp_path, tiny):
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", clone)
    [wheel] = (tmp_path / "dist").glob("*.whl")
    assert install_and_check(wheel, tmp_path, tiny())[0] == "c"


def test_from_a_git_url_with_no_compiler_it_falls_back_and_says_so_once(clone, tmp_path, tiny):
    backend, messages = install_and_check(f"git+{clone.as_uri()}", tmp_path, tiny(), CC="false")
    assert backend == "torch"
    assert messages.count("C kernels are unavailable") == 1


def test_the_build_settings_agree_with_the_source():
    [extension] = PROJECT["tool"]["setuptools"]["ext-modules"]
    assert extension["extra-compile-args"] == FLAGS
    assert {ROOT / name for name in extension["sources"] + extension["depends"]} == set(
        ROOT.glob("platform/backends/cpu/csrc/*")
    )
    assert PROJECT["project"]["version"] == __version__
