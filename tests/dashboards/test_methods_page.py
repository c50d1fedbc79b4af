"""The generated page docs/reference/methods.md."""

from dataclasses import dataclass, replace

from outrider.dashboards.methods_page import methods_page
from outrider.pipelines.registry.method import all_methods, find_method
from outrider.platform.settings.schema import Checked, option
from tests.support.paths import ROOT


def test_the_page_is_current():
    page = (ROOT / "docs/reference/methods.md").read_text(encoding="utf-8")
    assert page == methods_page(all_methods()), "Run `make docs`."


def test_an_entry_has_its_declaration_and_a_shared_option_is_described_once():
    @dataclass(frozen=True)
    class Options(Checked):
        mark: str = option("\n", "Where to stop", search=["\n", "end"])

    facts = {"paper": "Someone, A Title", "deviations": "It is smaller.", "aliases": ("m",)}
    mine = replace(find_method("fuzzy-sd"), name="mine", summary="Drafts.", options=Options, **facts)
    line = '- `mark="\\n"` ("\\n", end): Where to stop'
    entry = "### mine\n\nDrafts. **Lossy.** Needs a draft model. Also named `m`. Paper: Someone, A Title."
    assert f"{entry}\n\n*Differences from the paper:* It is smaller.\n\n{line}\n" in methods_page(
        [*all_methods(), mine]
    )
    page = methods_page([*all_methods(), mine, replace(mine, name="b"), replace(mine, name="c")])
    assert page.count(line) == 1 and f"{entry} Shared options: `mark`." in page
