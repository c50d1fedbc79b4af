"""The process reward models that `outrider train prm` saves: Skywork's layout, with a marker in config.json."""

import copy
from pathlib import Path
from typing import Any

from torch import nn

from outrider.platform.errors import InputError
from outrider.platform.format_version import refuse_newer_version
from outrider.platform.models.checkpoint import Checkpoint

KEY, VERSION = "outrider_reward", 1
VALUE_HEAD = "v_head.summary"


def save_process_model(folder: Path, model: Any, head: nn.Linear, tokenizer: Any, separator: str = "\n\n") -> None:
    """`model` is a causal language model of transformers, and `head` an `nn.Linear(hidden_size, 1)`.

    A step's reward is `sigmoid(head(state))`, where the state is `model.base_model(ids).last_hidden_state` at that
    step's read in `process.skywork_input(tokenizer, Attempt(problem, reply, separator))`.
    """
    weights = model.state_dict() | {f"{VALUE_HEAD}.{name}": value for name, value in head.state_dict().items()}
    model.save_pretrained(folder, state_dict=weights)
    tokenizer.save_pretrained(folder)
    config = copy.deepcopy(model.config)
    setattr(config, KEY, {"version": VERSION, "separator": separator})
    config.save_pretrained(folder)


def trained_separator(checkpoint: Checkpoint) -> str | None:
    """What closed each step in training. None for a checkpoint of another origin."""
    if (stated := getattr(checkpoint.config, KEY, None)) is None:
        return None
    where = f"{KEY} in config.json of {checkpoint.name}"
    version, separator = (stated.get(key) if isinstance(stated, dict) else None for key in ("version", "separator"))
    refuse_newer_version(where, version, VERSION)
    if version != VERSION or not separator or not isinstance(separator, str):
        raise InputError(f'{where} must be an object such as {{"version": {VERSION}, "separator": "\\n\\n"}}.')
    return separator
