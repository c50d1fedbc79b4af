"""The inputs and heads of outcome reward models (classifiers and judges), which give one reward for a whole reply."""

from collections.abc import Mapping
from typing import Any

from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.core.errors import InputError, unknown_name_error
from outrider.platform.models.reward.head import RewardHead
from outrider.platform.models.reward.process import RewardTokens, encode, render
from outrider.platform.models.reward.scorer import ClassifierInputFormat, ScorerInput

DEFAULT_RUBRIC = "Is the reply correct and helpful, as far as it goes?"
_BY_REFERENCE = "Judge the reply by the reference, and take the reference to be right."
_GOOD_LABELS = ("positive", "entailment")


def default_input_format(checkpoint: Checkpoint) -> ClassifierInputFormat:
    """Guesses what a classifier reads. A model with one output and no chat template is taken for a cross-encoder."""
    if checkpoint.hf_tokenizer.chat_template:
        return "chat"
    labels = [str(label).lower() for label in checkpoint.config.id2label.values()]
    return "pair" if len(labels) == 1 or "entailment" in labels else "reply"


def classifier_input(tokenizer: Any, input: ScorerInput, layout: ClassifierInputFormat) -> Mapping[str, list[int]]:
    """The token ids, and the model's other per-token arguments."""
    texts = [input.reply]
    if layout == "chat":
        texts = [render(tokenizer, [("user", input.prompt), ("assistant", input.reply)])]
    elif layout == "pair":
        texts = [input.prompt if input.reference is None else input.reference, input.reply]
    batches = [[text] for text in texts]  # outside a batch, an empty second text would not make a pair
    encoded = tokenizer(*batches, add_special_tokens=layout != "chat", verbose=False)
    if not encoded["input_ids"][0]:
        return tokenizer(tokenizer.bos_token or tokenizer.eos_token or " ", add_special_tokens=False)
    return {name: values[0] for name, values in encoded.items()}


def causal_classifier_input(
    tokenizer: Any, input: ScorerInput, layout: ClassifierInputFormat, pad_id: int | None
) -> RewardTokens:
    """Reads the reward at the last token that is not padding, as transformers does. A template may end in padding."""
    ids = classifier_input(tokenizer, input, layout)["input_ids"]
    last = next((position for position in reversed(range(len(ids))) if ids[position] != pad_id), 0)
    return RewardTokens(ids[: last + 1], [last])


def classifier_head(checkpoint: Checkpoint, label: str | int | None) -> RewardHead:
    config = checkpoint.config
    names = [str(config.id2label[index]) for index in sorted(config.id2label)]
    good = _class(checkpoint.name, names, label)
    others = [] if config.problem_type in ("multi_label_classification", "regression") else range(len(names))
    return RewardHead([good], [index for index in others if index != good], [("score", len(names))])


def judge_input(tokenizer: Any, input: ScorerInput, rubric: str) -> RewardTokens:
    """The judge's question. The reply follows the text that all candidates share, so that text is cached once."""
    parts, question = {"Prompt": input.prompt, "Reference": input.reference, "Reply": input.reply}, rubric
    if input.reference is not None:
        question = f"{_BY_REFERENCE} {rubric}"
    sections = "".join(f"{title}:\n{text}\n\n" for title, text in parts.items() if text is not None)
    turn = ("user", f"{sections}{question} Answer Yes or No.")
    ids = encode(tokenizer, render(tokenizer, [turn], add_generation_prompt=True, enable_thinking=False))
    return RewardTokens(ids, [len(ids) - 1])


def judge_head(tokenizer: Any) -> RewardHead:
    """A head that compares the first token of each spelling of yes with those of no."""
    yes, no = (
        {encode(tokenizer, spelling)[0] for spelling in (word, word.lower(), f" {word}", f" {word.lower()}")}
        for word in ("Yes", "No")
    )
    if not (yes - no and no - yes):
        raise InputError("The judge's tokenizer cannot tell yes from no. Use another chat model.")
    return RewardHead(sorted(yes - no), sorted(no - yes))


def _class(model: str, names: list[str], label: str | int | None) -> int:
    lowered = [name.lower() for name in names]
    if label is None:
        if len(names) == 1 or lowered == ["label_0", "label_1"]:
            return len(names) - 1
        if good := [name for name in _GOOD_LABELS if name in lowered]:
            return lowered.index(good[0])
        problem = f"Say which class of {model} is the good one. Set reward_label to one of: {', '.join(names)}."
        raise InputError(problem, key=("reward_label",))
    for spellings, wanted in ((names, label), (lowered, str(label).lower()), (range(len(names)), label)):
        if wanted in list(spellings):
            return list(spellings).index(wanted)
    raise InputError(str(unknown_name_error("reward_label", label, names)), key=("reward_label",), value=label)
