"""Withholds a sweep's scores if the token limit cut most replies before they could reach an answer."""

from dataclasses import replace
from typing import Any

from outrider.tuning.method_config import BASELINE
from outrider.tuning.results.schema import Results


def cut_replies_note(results: Results) -> str | None:
    """Why no score is shown, or None if the scores are shown.

    They are shown if the sweep optimises or limits the score, or if plain decoding mostly scores despite the cut.
    """
    final = results.final
    if results.kind != "sweep" or not final.rows or "score" in (*results.objectives, *results.constraints):
        return None
    if (score := final.rows[0].score) is None or score >= 0.5 or final.conditions.get("lm_eval"):
        return None
    limit = _highest_token_limit(results)
    lengths = [each["tokens"] for each in final.requests if each["method"] == BASELINE and each.get("tokens")]
    if not limit or 2 * (cut := sum(length >= limit for length in lengths)) <= len(lengths):
        return None
    return (
        f"Not shown, since {cut / len(lengths):.0%} of plain decoding's replies were cut at the limit of {limit:,} "
        "tokens. For a score, give a higher --max-tokens."
    )


def without_cut_scores(results: Results) -> Results:
    """The results as they are shown: without the scores, if `cut_replies_note` gives a reason."""
    if not cut_replies_note(results):
        return results
    conditions: dict[str, Any] = results.final.conditions | {"scorers": {}}
    final = replace(results.final, rows=[row.without_score() for row in results.final.rows], conditions=conditions)
    return replace(results, final=final, peers=[replace(peer, row=peer.row.without_score()) for peer in results.peers])


def _highest_token_limit(results: Results) -> int | None:
    """Prompts may have limits of their own, which the conditions hold only as a summary."""
    limits = results.final.conditions.get("sampling", {}).get("max_tokens")
    if isinstance(limits, dict):
        return limits.get("max") or max(map(int, limits["prompts_by_value"]))
    return limits
