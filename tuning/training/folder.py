"""A training's output folder: opening it for one experiment, exporting into it, and upgrading an old one."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from outrider.platform.backends.loader import resolve_device
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.checkpoints.identity import model_identity
from outrider.platform.config import FORMAT_VERSION as DECODER_FORMAT_VERSION
from outrider.platform.config import DecoderConfig, resolve_paths
from outrider.platform.core.errors import InputError
from outrider.platform.core.files import write_atomically
from outrider.platform.settings.yaml_files import dump_yaml, read_settings
from outrider.tuning.output import OutputFolder, input_files, open_output
from outrider.tuning.output.manifest import file_hash, is_experiment, read_manifest
from outrider.tuning.output.names import DECODER, EXPERIMENT, EXPORTED_FILES
from outrider.tuning.results.tracking import check_store
from outrider.tuning.training.data import read_texts
from outrider.tuning.training.experiment import (
    FORMAT_VERSION,
    VERSION_1_NAMES,
    Experiment,
    model_fingerprint,
    short_hash,
    write_fingerprints,
)
from outrider.tuning.training.features import FeatureExtractor, FeatureStore

# How far recomputed hidden states may lie from stored ones, as a share of their norm. A GPU computes in 16 bits.
_FLOAT32_TOLERANCE, _16_BIT_TOLERANCE = 0.01, 0.05
_WORKING_FILES = ("text.jsonl", "labels.jsonl", "features", "runs")  # a run adds to these as it goes

DecoderSettings = Mapping[str, Any]


@contextmanager
def open_training_folder(
    out: Path,
    fingerprints: Mapping[str, str],
    source: tuple[Experiment, Checkpoint] | None,
    *,
    exports: Sequence[str] = EXPORTED_FILES,
    tracking: str | None = None,
    is_tracked: bool = True,
) -> Iterator[OutputFolder]:
    """Opens a folder that is new or is this experiment's, unless a file of the user's has a name among `exports`.

    `source` is the experiment and its target model, for any training but one from scratch. Work in the
    `folder` of what this yields, which is not `out` if that lies in a Ray job's temporary folder.
    """

    def check(output: OutputFolder) -> None:
        experiment, address = output.folder / EXPERIMENT, output.address
        taken = [name for name in (*_WORKING_FILES, *exports) if os.path.lexists(output.folder / name)]
        if taken and not experiment.exists():
            raise InputError(f"{address} already has {taken[0]}, which training would replace. Give another --out.")
        manifest = output.manifest
        if os.path.lexists(experiment) and EXPERIMENT not in manifest and not is_experiment(experiment):
            read_settings(experiment, FORMAT_VERSION)  # refuses a newer version, whose layout may differ
            raise output.conflict(EXPERIMENT)
        # Once this training has exported, the manifest tells which of `exports` its kind really writes.
        names = [name for name in exports if name in manifest or DECODER not in manifest or DECODER not in exports]
        output.check(names, input_files(source[0].decoder) if source else ())
        if is_tracked:
            check_store(output, tracking)

    with open_output(out.resolve(), check) as output:
        if source:
            upgrade_folder(output.folder, source[0].decoder, source[1])
        if (path := output.folder / EXPERIMENT).exists():
            # Version 1 did not use a row's tools or schema, and stored no hash of them.
            stored = {"requests": fingerprints.get("requests")} | read_settings(path, FORMAT_VERSION)
            if parts := ", ".join(part for part, hash in fingerprints.items() if stored.get(part) != hash):
                problem = f"{output.address} holds an experiment that differs in its {parts}."
                raise InputError(f"{problem} Give another --out.")
        else:
            with output.replacing(keep_previous=False) as staged:
                write_fingerprints(staged, fingerprints)
        yield output


def export(
    output: OutputFolder, write: Callable[[Path], DecoderSettings], shared: DecoderSettings, name: str = DECODER
) -> str:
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
        with OutputFolder(str(previous), previous).replacing(keep_previous=False) as rewritten:
            write_atomically(rewritten / name, dump_yaml({"version": DECODER_FORMAT_VERSION, **values}))
    return str(output.folder / name)


def _is_known_unedited(folder: Path, name: str) -> bool:
    digest = read_manifest(folder).get(name)
    return digest is not None and digest == file_hash(folder / name)


def _with_paths_in(folder: Path, values: DecoderSettings, exported: DecoderSettings, staged: Path) -> dict[str, Any]:
    """A copy of `values` that names a path in `folder` wherever `exported` names that path in `staged`."""
    changed = dict(values)
    for key in values.keys() & exported.keys():
        if isinstance(value := exported[key], Mapping):
            changed[key] = _with_paths_in(folder, values[key], value, staged)
        elif isinstance(value, str) and Path(value).is_relative_to(staged):
            changed[key] = str(folder / Path(value).relative_to(staged))
    return changed


def upgrade_folder(out: Path, config: DecoderConfig, target: Checkpoint) -> None:
    """Records the target's identity in a folder of version 1, which knew a local model only by its path and file sizes.

    Any other folder, or another model's, is left alone.
    """
    if not (path := out / EXPERIMENT).exists():
        return
    stored = read_settings(path, FORMAT_VERSION)
    if stored.get("model") != _version_1_fingerprint(config, target) or not _features_match(out, config, target):
        return
    # The runs in the folder are named after these models, a local one by its absolute path, and keep their names.
    config = replace(config, **resolve_paths({"draft": config.draft}, Path()))
    names = {model_identity(config.draft_source): config.draft} if config.draft else {}
    if stored.get("kind") == short_hash("prm"):
        backbone = Checkpoint(config.draft_source) if config.draft else target
        unquantised = replace(config, quantization={})
        names[model_fingerprint(unquantised, backbone)] = _version_1_fingerprint(unquantised, backbone)
    write_fingerprints(out, stored | {"model": model_fingerprint(config, target), VERSION_1_NAMES: names})


def _version_1_fingerprint(config: DecoderConfig, model: Checkpoint) -> str:
    paths = {stored.file.path for stored, _, _ in model.tensors.values()}
    weights = model.revision or sorted((path.name, path.stat().st_size) for path in paths)
    return short_hash((model.revision or model.folder, weights, config.dtype, config.quantization.get("target")))


def _features_match(out: Path, config: DecoderConfig, target: Checkpoint) -> bool:
    """Whether the target still computes one text's stored states, which shows that its weights have not changed."""
    store = FeatureStore(out / "features", ())
    texts = [] if target.revision else [text for text in read_texts(out / "text.jsonl").values() if text.key in store]
    if not texts or not (stored := store.get((text := min(texts, key=lambda text: len(text.tokens))).key)):
        return True
    old = stored.final_hidden_states.float()
    new = FeatureExtractor(config, ()).extract(text).final_hidden_states.float()
    in_float32 = resolve_device(config) == "cpu" and config.dtype in ("auto", "float32")
    tolerance = _FLOAT32_TOLERANCE if in_float32 else _16_BIT_TOLERANCE
    return old.shape == new.shape and bool((new - old).norm() <= tolerance * old.norm())
