"""Stores a sweep's finished trials as an Optuna study. One write stores a whole trial, so none is left running."""

import logging
import secrets
from collections.abc import Mapping
from copy import copy
from dataclasses import fields, replace
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import optuna
from optuna.trial import FrozenTrial, TrialState

from outrider.platform.core.errors import InputError, first_line
from outrider.platform.core.files import refuse_newer_version
from outrider.platform.data.uris import redacted
from outrider.tuning.output import OutputFolder
from outrider.tuning.results import files
from outrider.tuning.results.saving import may_store_text
from outrider.tuning.results.schema import Trial
from outrider.tuning.sweep.config import SweepConfig
from outrider.tuning.sweep.fingerprint import describe_differences, upgrade_fingerprint
from outrider.tuning.sweep.sampler import RungValues, Suggestion

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
_NAME = "sweep"


class TrialResult(NamedTuple):
    """A worker's outcome for one trial. The trial gets its number when it is stored."""

    trial: Trial
    rungs: RungValues


class SweepStudy:
    """The study in a sweep's output folder, and its optional copy in a database."""

    def __init__(self, sweep: SweepConfig, fingerprint: Mapping[str, str], out: OutputFolder) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.sweep, storage = sweep, optuna.storages.JournalStorage(out.journal())
        self._stores_text = may_store_text(out, sweep.settings.log_text)
        if optuna.get_all_study_names(storage) and not _can_resume(storage, sweep, fingerprint, out.address):
            optuna.delete_study(study_name=_NAME, storage=storage)
        self._study = self._open(storage, _NAME)
        if "sweep" not in self._study.user_attrs:
            header = {"version": FORMAT_VERSION, "id": secrets.token_hex(8), "is": fingerprint}
            self._study.set_user_attr("sweep", header)
        self.id: str = self._study.user_attrs["sweep"]["id"]
        self.frozen_trials = self._study.get_trials(deepcopy=False)[:]
        self.trials = [_trial(frozen, frozen.number) for frozen in self.frozen_trials]
        self._database_study = self._open_database(sweep.settings.storage) if sweep.settings.storage else None

    @property
    def spent_s(self) -> float:
        """The seconds spent searching, over all runs of the sweep."""
        return self.frozen_trials[-1].user_attrs["spent_s"] if self.frozen_trials else 0.0

    def add(self, suggestion: Suggestion, result: TrialResult, spent_s: float) -> FrozenTrial:
        (trial, rungs), objectives = result, self.sweep.objectives
        complete, sign = trial.state == "COMPLETE", -1 if objectives.directions[0] == "minimize" else 1
        stored = trial if self._stores_text else files.trial_without_text(trial)
        if stored.error != trial.error:
            log.warning("Trial %d failed: %s", len(self.trials), trial.error)
        attributes = {name: value for name, value in vars(stored).items() if name not in ("number", "state")}
        frozen = optuna.trial.create_trial(
            state=TrialState[trial.state],
            values=[trial.figures[name] for name in objectives.names] if complete else None,
            params=suggestion.params,
            distributions=suggestion.distributions,
            user_attrs=attributes | {"key": suggestion.config.key, "rungs": rungs, "spent_s": spent_s},
            intermediate_values={count: sign * values[0] for count, values in rungs.items() if len(values) == 1},
            constraints={name: min(x, 1e30) for name, x in objectives.constraint_values(trial.figures).items()},
        )
        frozen.datetime_start = datetime.fromtimestamp(trial.started)
        frozen.datetime_complete = frozen.datetime_start + timedelta(seconds=trial.seconds)
        self._study.add_trial(frozen)
        self.frozen_trials.append(frozen)
        self.trials.append(replace(_trial(frozen, len(self.trials)), error=trial.error))
        try:
            if self._database_study:
                self._database_study.add_trial(self._for_database(frozen))
        except Exception as error:  # each database has errors of its own
            self._database_study = None
            log.warning("The study's database failed (%s). Running again will bring it up to date.", first_line(error))
        return frozen

    def _for_database(self, frozen: FrozenTrial) -> FrozenTrial:
        """The database may be on another machine, so without `log_text` it gets no error that may quote a reply."""
        if not self.sweep.settings.log_text:
            frozen = copy(frozen)
            frozen.user_attrs = frozen.user_attrs | {"error": files.trial_without_text(_trial(frozen, 0)).error}
        return frozen

    def _open(self, storage: optuna.storages.BaseStorage, name: str) -> optuna.Study:
        directions = self.sweep.objectives.directions
        return optuna.create_study(storage=storage, study_name=name, directions=directions, load_if_exists=True)

    def _open_database(self, address: str) -> optuna.Study | None:
        """Copies missing trials to the database. A bad address stops a new sweep, and only warns in a resumed one."""
        try:
            storage = optuna.storages.RDBStorage(address, engine_kwargs={"pool_pre_ping": True})
            study = self._open(storage, f"{self.sweep.name}-{self.id}")
            study.add_trials(map(self._for_database, self.frozen_trials[len(study.get_trials(deepcopy=False)) :]))
        except Exception as error:
            cause = first_line(error.__cause__ or error).replace(address, redacted(address))
            fix = "Install its driver, as outrider[postgres] does" if isinstance(error, ImportError) else "Check it"
            problem = f"Cannot use the storage {redacted(address)} ({cause}). {fix}, or leave it out."
            if not self.frozen_trials:
                raise InputError(problem) from None
            log.warning(problem)
            return None
        return study


def stored_fingerprint(out: OutputFolder) -> dict[str, str]:
    """The fingerprint of the sweep in this folder. It is empty if no trial there is complete."""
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


def _can_resume(
    storage: optuna.storages.BaseStorage, sweep: SweepConfig, fingerprint: Mapping[str, str], address: str
) -> bool:
    """Whether to keep the stored study. Raises if it has complete trials that are not comparable with this sweep's.

    A study with no complete trial is replaced, so that its failures are retried after the user has fixed their cause.
    """
    study = _load(storage, address)
    if not study.get_trials(deepcopy=False, states=[TrialState.COMPLETE]):
        return not study.trials and study.user_attrs.get("sweep", {}).get("is") == fingerprint
    stored: dict[str, Any] = study.user_attrs.get("sweep", {})
    if is_version_1 := stored.get("version") == 1:
        stored = stored | {"version": FORMAT_VERSION, "is": upgrade_fingerprint(stored["is"], sweep, fingerprint)}
    if stored.get("version") != FORMAT_VERSION:
        raise InputError(f"{address} holds a sweep of another version of outrider. Use that one, or another --out.")
    if changed := describe_differences(stored["is"], fingerprint):
        raise InputError(f"{address} holds a sweep whose trials are not comparable: {changed}. Give another --out.")
    if is_version_1:  # store the new fingerprint, which hashes every byte of the models
        study.set_user_attr("sweep", stored)
    return True


def _trial(stored: FrozenTrial, number: int) -> Trial:
    attributes: dict[str, Any] = stored.user_attrs | {"number": number, "state": stored.state.name}
    return Trial(**{field.name: attributes[field.name] for field in fields(Trial) if field.name in attributes})
