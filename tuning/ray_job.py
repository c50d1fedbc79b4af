"""Paths inside a Ray job's working directory, which is temporary and is the current directory of the job's actors."""

from pathlib import Path
from typing import Any

_UPLOAD_FOLDERS = ("runtime_resources", "working_dir_files")  # Ray unpacks each --working-dir in here, and evicts it


def job_working_dir(path: Path) -> Path | None:
    """The job working directory that contains `path`, or None."""
    return next((folder for folder in (path, *path.parents) if folder.parent.parts[-2:] == _UPLOAD_FOLDERS), None)


def relative_to_job(value: Any) -> Any:
    """Makes paths into this job's directory relative, so that the settings work on any node and after the job."""
    if isinstance(value, dict):
        return {key: relative_to_job(item) for key, item in value.items()}
    in_job = isinstance(value, str) and job_working_dir(Path.cwd())
    return value.replace(f"{Path.cwd()}/", "./", 1) if in_job and value.startswith(f"{Path.cwd()}/") else value
