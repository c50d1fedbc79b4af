"""The output folder of a training: holding it for one experiment, and exporting a trained model into it."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from outrider.platform.config import FORMAT_VERSION as DECODER_FORMAT_VERSION
from outrider.platform.config import DecoderConfig
from outrider.platform.errors import InputError
from outrider.platform.files import dump_yaml, read_settings, write_atomically
from outrider.platform.models.checkpoint import Checkpoint
from outrider.tuning.output import Output, input_files, open_output
from outrider.tuning.output.manifest import file_hash, read_manifest
from outrider.tuning.output.names import DECODER, EXPERIMENT, EXPORTED_FILES
from outrider.tuning.output.unrecorded import is_experiment
from outrider.tuning.tracking import check_store
from outrider.tuning.training.experiment import FORMAT_VERSION, Experiment, write_fingerprints
from outrider.tuning.training.migration import upgrade_folder

_WORKING_FILES = ("text.jsonl", "labels.jsonl", "features", "runs")  # a run adds to these as it goes

Settings = Mapping[str, Any]  # of a decoder


@contextmanager
def open_training_folder(
    out: Path,
    fingerprints: Mapping[str, str],
    source: tuple[Experiment, Checkpoint] | None,
    *,
    exports: Sequence[str] = EXPORTED_FILES,
    tracking: str | None = None,
    is_tracked: bool = True,
) -> Iterator[Output]:
    """Holds the folder if it is new or is this experiment's, and if no file of the user's is among the `exports`.

    `source` is the experiment and its target model, for any training but one from scratch. Work in the
    `folder` of what this yields, which is not `out` if that lies in a Ray job's temporary folder.
    """

    def check(output: Output) -> None:
        if not (output.folder / EXPERIMENT).exists() and (
            taken := [name for name in (*_WORKING_FILES, *exports) if os.path.lexists(output.folder / name)]
        ):
            raise InputError(
                f"{output.address} already has {taken[0]}, which training would replace. Give another --out."
            )
        manifest, experiment = output.manifest, output.folder / EXPERIMENT
        if os.path.lexists(experiment) and EXPERIMENT not in manifest and not is_experiment(experiment):
            read_settings(experiment, FORMAT_VERSION)  # refuses a newer version, whose layout may differ
            raise output.conflict(EXPERIMENT)
        # Once this training has exported, the manifest tells which of the names its kind uses.
        names = [name for name in exports if name in manifest or DECODER not in manifest or DECODER not in exports]
        output.check(names, input_files(source[0].decoder) if source else ())
        if is_tracked:
            check_store(output, tracking)

    with open_output(out, check) as output:
        if source:
            upgrade_folder(output.folder, source[0].decoder, source[1])
        if (output.folder / EXPERIMENT).exists():
            # Version 1 did not use a row's tools or schema, and stored no hash of them.
            stored = {"requests": fingerprints.get("requests")} | read_settings(
                output.folder / EXPERIMENT, FORMAT_VERSION
            )
            if changed := [part for part, hash in fingerprints.items() if stored.get(part) != hash]:
                raise InputError(
                    f"{output.address} holds an experiment that differs in its {', '.join(changed)}. "
                    "Give another --out."
                )
        else:
            with output.replacing(keep_previous=False) as staged:
                write_fingerprints(staged, fingerprints)
        yield output


def export(output: Output, write: Callable[[Path], Settings], shared: Settings, name: str = DECODER) -> str:
    """Exports what `write` puts in a folder together with a decoder file, and returns that file's path.

    `write` returns the settings that use its files, which override `shared`. An earlier export moves to previous/N.
    """
    with output.replacing(keep_previous=True) as staged:
        settings = write(staged)
        in_output = _with_paths_in(output.folder, settings, settings, staged)
        DecoderConfig.from_values(shared, in_output).write(staged / name)
    # The earlier decoder file must name the earlier weights. One that the user may have edited is left as it is.
    if (previous := output.moved_to) and _is_known_unedited(previous, name):
        values = _with_paths_in(previous, read_settings(previous / name, DECODER_FORMAT_VERSION), settings, staged)
        with Output(str(previous), previous).replacing(keep_previous=False) as rewritten:
            write_atomically(rewritten / name, dump_yaml({"version": DECODER_FORMAT_VERSION, **values}))
    return str(output.folder / name)


def _is_known_unedited(folder: Path, name: str) -> bool:
    digest = read_manifest(folder).get(name)
    return digest is not None and digest == file_hash(folder / name)


def _with_paths_in(folder: Path, values: Settings, exported: Settings, staged: Path) -> dict[str, Any]:
    """A copy of `values` that names a path in `folder` wherever `exported` names that path in `staged`."""
    changed = dict(values)
    for key in values.keys() & exported.keys():
        if isinstance(value := exported[key], Mapping):
            changed[key] = _with_paths_in(folder, values[key], value, staged)
        elif isinstance(value, str) and Path(value).is_relative_to(staged):
            changed[key] = str(folder / Path(value).relative_to(staged))
    return changed
