"""Upgrades a training folder from version 1, which knew a local model only by its path and its files' sizes."""

from dataclasses import replace
from pathlib import Path

from outrider.platform.config import DecoderConfig, anchored
from outrider.platform.files import read_settings
from outrider.platform.loading import chosen_device
from outrider.platform.models.checkpoint import Checkpoint
from outrider.platform.models.identity import model_identity
from outrider.tuning.output.names import EXPERIMENT
from outrider.tuning.training.experiment import (
    FORMAT_VERSION,
    VERSION_1_NAMES,
    model_fingerprint,
    short_hash,
    write_fingerprints,
)
from outrider.tuning.training.store import FeatureStore
from outrider.tuning.training.teacher import Teacher
from outrider.tuning.training.texts import read_texts

# How far recomputed states may lie from stored ones, as a share of their norm. A GPU computes in 16 bits.
_FLOAT32_TOLERANCE, _16_BIT_TOLERANCE = 0.01, 0.05


def upgrade_folder(out: Path, config: DecoderConfig, target: Checkpoint) -> None:
    """Records the target's identity in a folder of version 1. Any other folder, or another model's, is left alone."""
    if not (path := out / EXPERIMENT).exists():
        return
    stored = read_settings(path, FORMAT_VERSION)
    if stored.get("model") != _version_1_fingerprint(config, target) or not _features_match(out, config, target):
        return
    # The runs in the folder are named after these models, a local one by its absolute path, and keep their names.
    config = replace(config, **anchored({"draft": config.draft}, Path()))
    names = {model_identity(config.draft_source): config.draft} if config.draft else {}
    if stored.get("kind") == short_hash("prm"):
        backbone, unquantised = (
            Checkpoint(config.draft_source) if config.draft else target,
            replace(config, quantization={}),
        )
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
    old, new = stored.hidden.float(), Teacher(config, ()).features(text).hidden.float()
    in_float32 = chosen_device(config) == "cpu" and config.dtype in ("auto", "float32")
    tolerance = _FLOAT32_TOLERANCE if in_float32 else _16_BIT_TOLERANCE
    return old.shape == new.shape and bool((new - old).norm() <= tolerance * old.norm())
