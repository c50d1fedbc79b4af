"""The files that a command reads, which none of its outputs may replace."""

from pathlib import Path
from typing import TYPE_CHECKING

from outrider.platform.addresses import is_remote, local_path

if TYPE_CHECKING:
    from outrider.platform.config import DecoderConfig


def input_files(config: "DecoderConfig", *others: str | Path | None) -> list[Path]:
    """The local files that the decoder and `others` name. A model's folder is represented by its config.json."""
    names = [config.model, config.draft, config.reward, config.draft_vocabulary, *config.options.values(), *others]
    paths = [local_path(name) for name in names if isinstance(name, str | Path) and not is_remote(name)]
    return [*paths, *(path / "config.json" for path in paths)]
