"""Fetching a model's files from the Hugging Face hub, with each way that it fails put in plain words."""

import logging
from contextlib import suppress
from pathlib import Path

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils import validate_repo_id

from outrider.platform.errors import InputError

log = logging.getLogger(__name__)


def download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    """The folder of a snapshot that holds the files. A model that is already cached costs no request."""
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        raise InputError(f"There is no folder {name!r}, and it is not a hub id such as owner/model.") from None
    wanted = {"allow_patterns": patterns, "ignore_patterns": ["*/*"], "revision": revision}
    if revision is None:
        with suppress(errors.LocalEntryNotFoundError):
            folder = Path(snapshot_download(name, local_files_only=True, **wanted))  # type: ignore[call-overload]
            if _is_whole(folder):
                return folder
    log.info("Downloading %s of %s", "the weights" if revision else "the config and tokenizer", name)
    try:
        return Path(snapshot_download(name, **wanted))  # type: ignore[call-overload]
    except Exception as error:  # the hub's client lets its transport's own errors through
        raise InputError(_explain(name, error)) from None


def _is_whole(folder: Path) -> bool:
    """The weights are fetched last, so a snapshot that has them has the rest, unless another program made it."""
    return (folder / "config.json").exists() and any(folder.glob("*.safetensors")) and any(folder.glob("tokenizer*"))


def _explain(name: str, error: BaseException) -> str:
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    if isinstance(cause, errors.GatedRepoError):
        return f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then run `hf auth login`."
    if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in (401, 403, 404):
        return (
            f"There is no folder {name!r}, and the hub has no such model that you may read "
            f"(HTTP {cause.response.status_code}). Check the name; for a private or gated model, run `hf auth login`."
        )
    reason = str(cause).strip().partition("\n")[0]
    return f"{name} is not in the cache and could not be downloaded ({reason}). Try again, or give a folder."
