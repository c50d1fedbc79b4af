"""The trials that have ended, as an Optuna study. One write stores each whole, so none is ever left running."""

import logging
import secrets
from collections.abc import Mapping
from copy import copy
from dataclasses import fields, replace
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import optuna
from optuna.trial import FrozenTrial, TrialState

from outrider.platform.addresses import redacted
from outrider.platform.errors import InputError, first_line
from outrider.platform.format_version import refuse_newer_version
from outrider.tuning import saved
from outrider.tuning.keeping import gets_text
from outrider.tuning.output import Output
from outrider.tuning.results import Trial
from outrider.tuning.sweep.file import Sweep
from outrider.tuning.sweep.identity import differences, upgrade_identity
from outrider.tuning.sweep.search import Bars, Point, directions

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
_NAME = "sweep"


class Attempt(NamedTuple):
    """What a worker made of a point. The trial has no number yet."""

    trial: Trial
    rungs: Bars


class Study:
    def __init__(self, sweep: Sweep, identity: Mapping[str, str], out: Output) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._sweep, storage = sweep, optuna.storages.JournalStorage(out.journal())
        self._stores_text = gets_text(out, sweep.settings.log_text)
        if optuna.get_all_study_names(storage) and not _carries_on(storage, sweep, identity, out.address):
            optuna.delete_study(study_name=_NAME, storage=storage)
        self._study = self._open(storage, _NAME)
        if "sweep" not in self._study.user_attrs:
            self._study.set_user_attr("sweep", {"version": FORMAT_VERSION, "id": secrets.token_hex(8), "is": identity})
        self.id: str = self._study.user_attrs["sweep"]["id"]
        self.stored = self._study.get_trials(deepcopy=False)[:]
        self.trials = [_trial(own, own.number) for own in self.stored]
        self._copy = self._open_copy(sweep.settings.storage) if sweep.settings.storage else None

    @property
    def spent_s(self) -> float:
        """In searching, over all runs."""
        return self.stored[-1].user_attrs["spent_s"] if self.stored else 0.0

    def add(self, point: Point, attempt: Attempt, spent_s: float) -> FrozenTrial:
        (trial, rungs), goal = attempt, self._sweep.goal
        complete, sign = trial.state == "COMPLETE", -1 if directions(self._sweep)[0] == "minimize" else 1
        stored = trial if self._stores_text else saved.trial_without_text(trial)
        if stored.error != trial.error:
            log.warning("Trial %d failed: %s", len(self.trials), trial.error)
        own = {name: value for name, value in vars(stored).items() if name not in ("number", "state")}
        frozen = optuna.trial.create_trial(
            state=TrialState[trial.state],
            values=[trial.figures[name] for name in goal.objectives] if complete else None,
            params=point.params,
            distributions=point.distributions,
            user_attrs=own | {"key": point.setup.key, "rungs": rungs, "spent_s": spent_s},
            intermediate_values={count: sign * merits[0] for count, merits in rungs.items() if len(merits) == 1},
            constraints={name: min(excess, 1e30) for name, excess in goal.excesses(trial.figures).items()},
        )
        frozen.datetime_start = datetime.fromtimestamp(trial.started)
        frozen.datetime_complete = frozen.datetime_start + timedelta(seconds=trial.seconds)
        self._study.add_trial(frozen)
        self.stored.append(frozen)
        self.trials.append(replace(_trial(frozen, len(self.trials)), error=trial.error))
        try:
            if self._copy:
                self._copy.add_trial(self._for_database(frozen))
        except Exception as error:  # each database has errors of its own
            self._copy = None
            log.warning("The study's database failed (%s). Running again will bring it up to date.", first_line(error))
        return frozen

    def _for_database(self, frozen: FrozenTrial) -> FrozenTrial:
        """The `storage` database is off this machine, so without `log_text` it gets no error that may quote a reply."""
        if not self._sweep.settings.log_text:
            frozen = copy(frozen)
            frozen.user_attrs = frozen.user_attrs | {"error": saved.trial_without_text(_trial(frozen, 0)).error}
        return frozen

    def _open(self, storage: optuna.storages.BaseStorage, name: str) -> optuna.Study:
        return optuna.create_study(
            storage=storage, study_name=name, directions=directions(self._sweep), load_if_exists=True
        )

    def _open_copy(self, address: str) -> optuna.Study | None:
        """A bad address stops a new sweep, but not one that has trials to carry on from."""
        try:
            storage = optuna.storages.RDBStorage(address, engine_kwargs={"pool_pre_ping": True})
            study = self._open(storage, f"{self._sweep.name}-{self.id}")
            study.add_trials(map(self._for_database, self.stored[len(study.get_trials(deepcopy=False)) :]))
        except Exception as error:
            cause = first_line(error.__cause__ or error).replace(address, redacted(address))
            fix = "Install its driver, as outrider[postgres] does" if isinstance(error, ImportError) else "Check it"
            problem = f"Cannot use the storage {redacted(address)} ({cause}). {fix}, or leave it out."
            if not self.stored:
                raise InputError(problem) from None
            log.warning(problem)
            return None
        return study


def stored_identity(out: Output) -> dict[str, str]:
    """The identity of the sweep in this folder. It is empty if no trial there was completed."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    storage = optuna.storages.JournalStorage(out.journal())
    if not optuna.get_all_study_names(storage):
        return {}
    study = _load(storage, out.address)
    completed = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
    return dict(study.user_attrs.get("sweep", {}).get("is", {})) if completed else {}


def _load(storage: optuna.storages.BaseStorage, address: str) -> optuna.Study:
    study = optuna.load_study(study_name=_NAME, storage=storage)
    refuse_newer_version(f"The sweep in {address}", study.user_attrs.get("sweep", {}).get("version"), FORMAT_VERSION)
    return study


def _carries_on(storage: optuna.storages.BaseStorage, sweep: Sweep, identity: Mapping[str, str], address: str) -> bool:
    """One that measured nothing does not: it is this sweep before it was put right, and its failures are retried."""
    study = _load(storage, address)
    if not study.get_trials(deepcopy=False, states=[TrialState.COMPLETE]):
        return not study.trials and study.user_attrs.get("sweep", {}).get("is") == identity
    stored: dict[str, Any] = study.user_attrs.get("sweep", {})
    if is_version_1 := stored.get("version") == 1:
        stored = stored | {"version": FORMAT_VERSION, "is": upgrade_identity(stored["is"], sweep, identity)}
    if stored.get("version") != FORMAT_VERSION:
        raise InputError(f"{address} holds a sweep of another version of outrider. Use that one, or another --out.")
    if changed := differences(stored["is"], identity):
        raise InputError(f"{address} holds a sweep whose trials are not comparable: {changed}. Give another --out.")
    if is_version_1:  # from now on, every byte of its models counts
        study.set_user_attr("sweep", stored)
    return True


def _trial(stored: FrozenTrial, number: int) -> Trial:
    own: dict[str, Any] = stored.user_attrs | {"number": number, "state": stored.state.name}
    return Trial(**{field.name: own[field.name] for field in fields(Trial) if field.name in own})
