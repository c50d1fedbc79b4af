"""The files that a command reads, which none of its outputs may replace."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from outrider.platform.addresses import check_local, is_remote, local_path
from outrider.platform.errors import InputError
from outrider.tuning.output.names import CHOICE_FILES, DECODER

if TYPE_CHECKING:
    from outrider.platform.config import DecoderConfig


def input_files(config: "DecoderConfig", *others: str | Path | None) -> list[Path]:
    """The local files that the decoder and `others` name. A model's folder is represented by its config.json."""
    names = [config.model, config.draft, config.reward, config.draft_vocabulary, *config.options.values(), *others]
    paths = [local_path(name) for name in names if isinstance(name, str | Path) and not is_remote(name)]
    return [*paths, *(path / "config.json" for path in paths)]


def check_training_out(out: Path, kind: str, config: Path | None) -> None:
    """Refuses an --out of `train` that is not a local folder, or that holds the --config which it would replace."""
    check_local(out, "--out")
    decoder_file = local_path(out) / (CHOICE_FILES[kind][0] if kind in CHOICE_FILES else DECODER)
    if config and os.path.realpath(config) == os.path.realpath(decoder_file):
        raise InputError(f"This command both uses {config} and would replace it. Give another --out.")
