"""A self-contained page that plays back a denoiser's canvas, round by round."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from outrider.dashboards.templating import render
from outrider.pipelines.engine.timeline import TimelineEvent

MASK = -1

RoundDetails = Mapping[str, Any]  # the details of a "round" event


def canvas_page(
    title: str,
    events: Iterable[TimelineEvent],
    prompts: Sequence[tuple[str, str]],
    decode: Callable[[Sequence[int]], str],
    end_ids: Collection[int],
) -> str:
    """`prompts` are the name and the text of each request, in order."""
    requests: dict[int, list[RoundDetails]] = {}
    for event in events:
        if event.kind == "round":
            if event.details.get("first"):  # a preempted request repeats its rounds
                requests.pop(event.details["request"], None)
            requests.setdefault(event.details["request"], []).append(event.details)
    replies = [requests[id] for id in sorted(requests)]
    if len(replies) != len(prompts):  # some requests have no rounds, so the rest cannot be matched to prompts
        prompts = [(f"reply {number}", "") for number in range(1, len(replies) + 1)]
    canvases = (canvas for rounds in replies for each in rounds for canvas in (*each["branches"], each["after"]))
    ids = {id for canvas in canvases for id in canvas}
    trace = {
        "words": {id: "end" if id in end_ids else decode([id]) or f"#{id}" for id in ids - {MASK}},
        "ends": sorted(end_ids),
        "replies": [
            {"name": name, "prompt": text} | _request_view(rounds)
            for (name, text), rounds in zip(prompts, replies, strict=True)
        ],
    }
    return render("canvas.html", title=title, trace=trace)


def _request_view(rounds: Sequence[RoundDetails]) -> dict[str, Any]:
    """Canvases are stored as changes, or the page would grow with the square of a reply's length."""
    before, steps = rounds[0]["branches"][0], []
    for each in rounds:
        anchor = each["branches"][0]
        branches = [
            {"score": score if score is not None and math.isfinite(score) else None, "extra": _changes(anchor, branch)}
            for branch, score in zip(each["branches"], each["scores"], strict=True)
        ]
        steps.append(
            {
                "anchor": {"length": len(anchor), "changes": _changes(before, anchor)},
                "branches": branches,
                "winner": each["winner"],
                "after": {"length": len(each["after"]), "changes": _changes(before, each["after"])},
            }
        )
        before = each["after"]
    return {"infills": rounds[0]["start"] == 0, "first": rounds[0]["branches"][0], "rounds": steps}


def _changes(old: Sequence[int], new: Sequence[int]) -> list[tuple[int, int]]:
    """The positions that differ, each with its new token. A position past the end of `old` counts as a mask."""
    return [(at, id) for at, id in enumerate(new) if id != (old[at] if at < len(old) else MASK)]
