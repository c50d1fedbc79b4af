"""The check of the import rules passes a tree that keeps them, and names each kind of violation."""

import runpy

import pytest

from tests.support.paths import ROOT

violations = runpy.run_path(ROOT / ".ci" / "check_imports.py")["violations"]

METHODS = "outrider.pipelines.methods"
TREE = {
    "pipelines/part.py": "",
    "pipelines/engine.py": "from outrider.pipelines.part import Part",
    "pipelines/methods/__init__.py": "",
    "pipelines/methods/search/beam.py": "",
    "pipelines/methods/search/search.py": "",
    "pipelines/methods/speculative/auto/auto.py": "",
    "pipelines/methods/speculative/auto/estimator.py": "",
    "pipelines/methods/speculative/heads/eagle.py": "",
    "pipelines/methods/speculative/heads/medusa.py": "",
}


@pytest.mark.parametrize(
    ("file", "line", "violation"),
    [
        ("part", "from outrider.platform.kv_cache.allocator import SequenceKV", None),
        ("part", "import platform", None),
        ("part", "from outrider.tuning.bench import run", "pipelines may not import"),
        ("part", "from outrider import tuning", "pipelines may not import"),
        ("part", "from outrider import LLM", "pipelines may not import"),
        ("part", "def late():\n    import outrider.cli", "pipelines may not import"),
        ("part", "import actors.handle", "by its full name"),
        ("part", "from . import engine", "by its full name"),
        ("part", "from outrider.pipelines import methods", None),
        ("part", f"from {METHODS}.speculative.heads import eagle", "belongs to a method"),
        ("methods/speculative/heads/medusa", f"from {METHODS}.speculative.heads.eagle import X", "belongs to a method"),
        ("methods/speculative/heads/medusa", f"import {METHODS}.speculative.auto.estimator", "belongs to a method"),
        ("methods/search/search", f"import {METHODS}.search.beam", "belongs to a method"),
        ("methods/speculative/auto/auto", f"import {METHODS}.speculative.auto.estimator", None),
        ("part", "from outrider.pipelines.engine import Engine", "import cycle"),
        ("part", "def late():\n    from outrider.pipelines import engine", "import cycle"),
        ("part", "if TYPE_CHECKING:\n    from outrider.pipelines.engine import Engine", None),
    ],
)
def test_an_import_is_allowed_or_its_violation_is_named(tmp_path, file, line, violation):
    for name, source in (TREE | {f"pipelines/{file}.py": line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    assert [violation in found for found in violations(tmp_path)] == ([True] if violation else [])
