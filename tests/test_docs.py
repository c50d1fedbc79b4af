"""The docs' links and paths lead somewhere, and the source's modules and public classes have docstrings."""

import ast
import re

import pytest

from tests.support.paths import ROOT

LAYERS = ("platform", "actors", "pipelines", "tuning", "dashboards", "outrider")
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_broken(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return not target.exists() or bool(anchor and anchor not in anchors(target))


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))]
    assert len(links) > 100
    assert [f"{page.name}: {link}" for page, link in links if is_broken(page, link)] == []


def test_every_source_path_exists():
    pattern = rf"`((?:{'|'.join(LAYERS)}|tests|benchmarks|recipes|docs)/[\w./-]*)`"
    paths = [(page, path) for page in PAGES for path in re.findall(pattern, prose(page))]
    assert len(paths) > 50
    assert [f"{page.name}: {path}" for page, path in paths if not (ROOT / path).exists()] == []


@pytest.mark.slow
def test_every_module_and_public_class_has_a_docstring():
    missing = []
    for file in (file for layer in LAYERS for file in (ROOT / layer).rglob("*.py")):
        module = ast.parse(file.read_text(encoding="utf-8"))
        classes = [node for node in module.body if isinstance(node, ast.ClassDef) and not node.name.startswith("_")]
        missing += [f"{file}:{getattr(node, 'name', '')}" for node in (module, *classes) if not ast.get_docstring(node)]
    assert missing == []
