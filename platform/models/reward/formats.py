"""Recognises a reward model's format, which decides how its input is built and where its rewards are read.

This module also saves the process reward models of `outrider train prm`, which have Skywork's layout and a marker in
config.json.
"""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.core.errors import InputError, under_setting
from outrider.platform.core.files import refuse_newer_version
from outrider.platform.models.registry import is_native
from outrider.platform.models.reward import outcome, process
from outrider.platform.models.reward.head import RewardHead
from outrider.platform.models.reward.scorer import RewardFormat, ScorerInput, ScorerSettings

CONFIG_KEY, FORMAT_VERSION = "outrider_reward", 1
VALUE_HEAD = "v_head.summary"


def save_process_model(folder: Path, model: Any, head: nn.Linear, tokenizer: Any, separator: str = "\n\n") -> None:
    """Saves a transformers causal language model with its value `head`, an `nn.Linear(hidden_size, 1)`.

    A step's reward is `sigmoid(head(state))`. The state is `model.base_model(ids).last_hidden_state` at that step's
    reward position in `process.skywork_input(tokenizer, ScorerInput(problem, reply, separator))`.
    """
    weights = model.state_dict() | {f"{VALUE_HEAD}.{name}": value for name, value in head.state_dict().items()}
    model.save_pretrained(folder, state_dict=weights)
    tokenizer.save_pretrained(folder)
    config = copy.deepcopy(model.config)
    setattr(config, CONFIG_KEY, {"version": FORMAT_VERSION, "separator": separator})
    config.save_pretrained(folder)


def trained_separator(checkpoint: Checkpoint) -> str | None:
    """The text that ended each step in `outrider train prm`, or None if the checkpoint was trained elsewhere."""
    if (stated := getattr(checkpoint.config, CONFIG_KEY, None)) is None:
        return None
    where = f"{CONFIG_KEY} in config.json of {checkpoint.name}"
    version, separator = (stated.get(key) if isinstance(stated, dict) else None for key in ("version", "separator"))
    refuse_newer_version(where, version, FORMAT_VERSION)
    if version != FORMAT_VERSION or not separator or not isinstance(separator, str):
        raise InputError(f'{where} must be an object such as {{"version": {FORMAT_VERSION}, "separator": "\\n\\n"}}.')
    return separator


_ARCHITECTURES: dict[str, RewardFormat] = {
    "Qwen2ForProcessRewardModel": "qwen-prm",
    "Qwen2ForRewardModel|Qwen2ForPrmModel": "skywork",
    r"\w+ForSequenceClassification": "classifier",
}
# These two formats are ordinary language models, so only the checkpoint's name tells them from a judge.
_NAMES: dict[str, RewardFormat] = {"math-shepherd.*prm": "math-shepherd", "llama3.1-8b-prm-|rlhflow.*prm": "rlhflow"}
_OWN_OPTIONS: dict[str, RewardFormat] = {"reward_label": "classifier", "reward_input": "classifier", "rubric": "judge"}


@dataclass(frozen=True)
class RewardModelSpec:
    """How to build a reward model's input, and how to turn its output into a reward."""

    format: RewardFormat
    encode: Callable[[ScorerInput], Any]  # gives `RewardTokens` if `causal`, or else the transformers model's arguments
    head: RewardHead
    causal: bool = True  # whether the model runs through `Model.run`, with a prefix cache


def resolve_reward_model(checkpoint: Checkpoint, settings: ScorerSettings) -> RewardModelSpec:
    if checkpoint.hf_tokenizer is None:
        raise InputError(f"{checkpoint.name} has no tokenizer files, and a reward model is given text. Add them.")
    if checkpoint.denoiser_spec:
        raise InputError(f"{checkpoint.name} fills in masks, and gives no reward. Give a reward model or a chat model.")
    format = _recognise(checkpoint) if settings.reward_format == "auto" else settings.reward_format
    for name, owner in _OWN_OPTIONS.items():
        if format != owner and getattr(settings, name) != getattr(ScorerSettings, name):
            problem = f"{name} is for a {owner}, and {checkpoint.name} is read as {format}. Drop it."
            raise InputError(problem, key=(name,))
    with under_setting("reward_format"):
        _check_fit(checkpoint, format)
    spec = _classifier(checkpoint, settings) if format == "classifier" else _causal(checkpoint, format, settings)
    try:
        spec.encode(ScorerInput("a", "b"))
    except Exception as error:  # a template is a program, and may raise anything
        raise InputError(f"{checkpoint.name} cannot be read as {format}: {error}. Check reward_format.") from None
    return spec


def _recognise(checkpoint: Checkpoint) -> RewardFormat:
    if trained_separator(checkpoint):
        return "skywork"
    architectures = " ".join(checkpoint.config.architectures or ())
    for text, patterns in ((architectures, _ARCHITECTURES), ("/".join(checkpoint.name.split("/")[-2:]), _NAMES)):
        for pattern, format in patterns.items():
            if re.search(pattern, text, re.IGNORECASE):
                return format
    if re.search("Reward|Classification|Model$", architectures) and "LMHead" not in architectures:
        raise InputError(f"{checkpoint.name} is a {architectures}, which is not a known kind of reward model.")
    return "skywork" if f"{VALUE_HEAD}.weight" in checkpoint.tensors else "judge"


def _check_fit(checkpoint: Checkpoint, format: RewardFormat) -> None:
    tokenizer, problem = checkpoint.hf_tokenizer, None
    if format in ("qwen-prm", "rlhflow", "judge") and not tokenizer.chat_template:
        problem = "has no chat template"
    elif format == "qwen-prm" and process.QWEN_MARK not in tokenizer.get_added_vocab():
        problem = f"has no token {process.QWEN_MARK}"
    if problem:
        raise InputError(
            f"{checkpoint.name} {problem}, so it cannot be read as {format}. Set reward_format, or use another model."
        )


def _causal(checkpoint: Checkpoint, format: RewardFormat, settings: ScorerSettings) -> RewardModelSpec:
    tokenizer = checkpoint.hf_tokenizer
    if format == "judge":
        encode = partial(outcome.judge_input, tokenizer, rubric=settings.rubric or outcome.DEFAULT_RUBRIC)
        return RewardModelSpec(format, encode, outcome.judge_head(tokenizer))
    if format == "skywork":
        encode = partial(process.skywork_input, tokenizer, mark=trained_separator(checkpoint))
        return RewardModelSpec(format, encode, RewardHead([0], layers=[(VALUE_HEAD, 1)]))
    if format == "qwen-prm":
        layers = [("score.0", checkpoint.config.get_text_config().hidden_size), ("score.2", 2)]
        return RewardModelSpec(format, partial(process.qwen_input, tokenizer), RewardHead([1], [0], layers))
    build, before = (process.rlhflow_input, "") if format == "rlhflow" else (process.shepherd_input, "a ")
    plus, minus = (process.encode(tokenizer, before + sign)[-1:] for sign in "+-")
    return RewardModelSpec(format, partial(build, tokenizer), RewardHead(plus, minus))


def _classifier(checkpoint: Checkpoint, settings: ScorerSettings) -> RewardModelSpec:
    tokenizer, config = checkpoint.hf_tokenizer, checkpoint.config
    layout = outcome.default_input_format(checkpoint) if settings.reward_input == "auto" else settings.reward_input
    if layout == "chat" and not tokenizer.chat_template:
        problem = f"{checkpoint.name} has no chat template. Set reward_input to reply or pair."
        raise InputError(problem, key=("reward_input",))
    head = outcome.classifier_head(checkpoint, settings.reward_label)
    if is_native(config):
        encode = partial(outcome.causal_classifier_input, tokenizer, layout=layout, pad_id=config.pad_token_id)
        return RewardModelSpec("classifier", encode, head)
    encode = partial(outcome.classifier_input, tokenizer, layout=layout)
    return RewardModelSpec("classifier", encode, head, causal=False)
