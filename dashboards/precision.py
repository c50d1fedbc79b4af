"""The points of the precision chart that are not finalists: models over the KL limit, and a sweep's peers."""

from outrider.tuning.method_config import MethodConfig, settings_key
from outrider.tuning.results.schema import PeerResult, Results, Trial
from outrider.tuning.sweep.finalist_names import settings_label, with_qualifier


def trials_over_limit(results: Results) -> dict[str, Trial]:
    """The fastest trial of each changed model that is over `max_kl` and has no finalist, by its name."""
    limit = results.constraints.get("mean_kl", float("inf"))
    over = [t for t in results.trials if t.figures.get("mean_kl", 0) > limit and "tokens_per_s" in t.figures]
    of_finalists = results.final.conditions.get("settings", {}).values()
    seen = {settings_key(MethodConfig("", settings=settings).target_settings) for settings in of_finalists}
    named: dict[str, Trial] = {}
    for trial in sorted(over, key=lambda trial: (trial.state != "COMPLETE", -trial.figures["tokens_per_s"])):
        target = MethodConfig(trial.method, settings=trial.settings).target_settings
        if settings_key(target) not in seen:
            seen.add(settings_key(target))
            name = with_qualifier(trial.method, settings_label(target))
            named[with_qualifier(name, f"trial {trial.number}") if name in named else name] = trial
    return named


def fastest_peers(results: Results) -> list[PeerResult]:
    """The fastest variant of each peer on each of its weights, with the fastest first."""
    fastest: dict[str, PeerResult] = {}
    for result in sorted(results.peers, key=lambda result: -(result.row.speedup or 0)):
        if result.row.speedup:
            fastest.setdefault(result.peer, result)
    return list(fastest.values())
