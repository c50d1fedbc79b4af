"""The page that plays back a denoiser's canvas, and rounds in a timeline."""

import json
import re

import pytest

from outrider.dashboards.canvas import canvas_page
from outrider.dashboards.chrome_trace import write_trace
from outrider.pipelines.engine.timeline import TimelineEvent
from tests.support.browser import MARKUP, run_page
from tests.support.denoisers import family_denoiser

WORDS = ["", "one", "two", MARKUP, "four"]

# Runs after the page's own script, as a user would, and leaves what it saw in the document.
DRIVER = """<script type="module">
const [seen, all] = [{}, (query) => [...document.querySelectorAll(query)].map((each) => each.textContent)];
const look = (name) => seen[name] = {
  status: all("#status")[0], button: all("#play")[0], prompt: all("#prompt")[0], images: document.images.length,
  fresh: all("#canvas .fresh"), extra: all("#canvas .extra"), spare: all("#canvas .spare"),
  masks: all("#canvas .mask").length, scores: all("td.score"), winner: all(".winner td"),
};
const press = (key) => document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
const set = (id, property, value, event) =>
  Object.assign(document.getElementById(id), { [property]: value }).dispatchEvent(new Event(event));
const wait = () => new Promise((done) => setTimeout(done, 3000));
press("Home"); press("ArrowLeft"); look("start");
press("ArrowRight"); press("ArrowRight"); look("second");
set("slider", "value", 1, "input"); look("slid");
press(" "); look("playing");
document.getElementById("play").click(); await wait(); look("paused");
press(" "); await wait(); look("played");
set("reply", "selectedIndex", 1, "change"); press("End"); look("other");
document.body.append(Object.assign(document.createElement("output"), { textContent: JSON.stringify(seen) }));
</script>"""


def round_(request, branches, scores, winner, after):
    details = {"request": request, "start": 3, "branches": branches, "scores": scores, "winner": winner, "after": after}
    return TimelineEvent("round", "round", 0, 0, details)


EVENTS = [
    round_(8, [[-1]], [None], 0, [4]),
    round_(7, [[-1] * 5], [None], 0, [1, -1, -1, -1, -1]),
    TimelineEvent("compute", "pass", 0, 1, {}),
    round_(7, [[1, -1, -1, -1, -1], [1, -1, 3, -1, -1]], [float("nan"), 0.75], 1, [1, 2, 3, -1, -1]),
    round_(7, [[1, 2, 3, -1, -1]], [None], 0, [1, 2, 3, 0, 4]),
]


def page(prompts):
    return canvas_page(MARKUP, EVENTS, prompts, lambda ids: WORDS[ids[0]], {0})


def data(text):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', text)[1])


def test_the_page_plays_in_a_browser(tmp_path):
    seen = run_page(page([("a", MARKUP), ("b", "second")]) + DRIVER, tmp_path, "--virtual-time-budget=10000")

    assert (seen["start"]["masks"], seen["start"]["prompt"]) == (5, MARKUP)
    second = seen["second"]
    assert second["status"] == "Round 2 of 3: 2 tokens committed, 2 masks left, 3 branch evaluations so far"
    assert (second["fresh"], second["extra"], second["scores"]) == (["two"], [MARKUP], ["-", "0.750"])
    assert second["winner"] == ["branch 1 ✓ wins", "0.750", "", f"{MARKUP}at 2"]
    assert seen["slid"]["fresh"] == seen["paused"]["fresh"] == ["one"]
    assert [seen[name]["button"] for name in ("playing", "paused", "played")] == ["Pause", "Play", "Play"]
    assert (seen["played"]["masks"], seen["played"]["spare"]) == (0, ["four"])
    assert (seen["other"]["prompt"], seen["other"]["fresh"]) == ("second", ["four"])
    assert not any(look["images"] for look in seen.values())


def test_a_prompt_is_never_shown_with_the_rounds_of_another_request():
    assert [reply["prompt"] for reply in data(page([("a", "A"), ("b", "B"), ("c", "C")]))["replies"]] == ["", ""]


def test_a_timeline_shows_rounds_as_instants(tmp_path):
    write_trace(tmp_path / "trace.json", {"lopa": {"target": EVENTS}})
    entries = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [entry["ph"] for entry in entries if entry["name"] == "round"] == ["i"] * 4


def test_generate_writes_every_round_of_every_prompt(cli, tmp_path):
    (tmp_path / "prompts.txt").write_text("first\nsecond\n")
    flags = ["--model", family_denoiser(tmp_path / "model", "llada"), "--method", "lopa", "--max-tokens", 8, "--json"]
    code, out, _ = cli("generate", *flags, "--prompts", tmp_path / "prompts.txt", "--trace", tmp_path / "a.html")
    replies = data((tmp_path / "a.html").read_text())["replies"]
    all_stats = [json.loads(x)["stats"] for x in out.splitlines()]
    assert code == 0 and [reply["prompt"] for reply in replies] == ["first", "second"]
    for reply, stats in zip(replies, all_stats, strict=True):
        widths = [len(each["branches"]) for each in reply["rounds"]]
        assert (len(widths), sum(widths), max(widths)) == (stats["target_passes"], stats["branches"], 4)


@pytest.mark.parametrize(
    ("name", "message"), [("a.html", "left to right"), ("gone/a.html", "folder that exists"), ("a.jsonl", ".html")]
)
def test_a_trace_that_cannot_be_made_is_refused(cli, tiny, tmp_path, name, message):
    code, out, error = cli("generate", "Hello", "--model", tiny(), "--trace", tmp_path / name)
    assert (code, out) == (2, "") and message in error
