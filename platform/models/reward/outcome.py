"""What classifiers and judges are shown. Each gives one reward, for the whole reply."""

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
    """A lone output, with no chat template, marks a cross-encoder."""
    if checkpoint.hf_tokenizer.chat_template:
        return "chat"
    labels = [str(label).lower() for label in checkpoint.config.id2label.values()]
    return "pair" if len(labels) == 1 or "entailment" in labels else "reply"


def classifier_input(tokenizer: Any, attempt: ScorerInput, shown: ClassifierInputFormat) -> Mapping[str, list[int]]:
    """The ids, and whatever else the model takes for each."""
    texts = [attempt.reply]
    if shown == "chat":
        texts = [render(tokenizer, [("user", attempt.prompt), ("assistant", attempt.reply)])]
    elif shown == "pair":
        texts = [attempt.prompt if attempt.reference is None else attempt.reference, attempt.reply]
    batches = [[text] for text in texts]  # outside a batch, an empty second text would not make a pair
    encoded = tokenizer(*batches, add_special_tokens=shown != "chat", verbose=False)
    if not encoded["input_ids"][0]:
        return tokenizer(tokenizer.bos_token or tokenizer.eos_token or " ", add_special_tokens=False)
    return {name: values[0] for name, values in encoded.items()}


def causal_classifier_input(
    tokenizer: Any, attempt: ScorerInput, shown: ClassifierInputFormat, pad_id: int | None
) -> RewardTokens:
    """As transformers does, it reads the last token that is not the pad token, which a template may end with."""
    ids = classifier_input(tokenizer, attempt, shown)["input_ids"]
    last = next((position for position in reversed(range(len(ids))) if ids[position] != pad_id), 0)
    return RewardTokens(ids[: last + 1], [last])


def classifier_head(checkpoint: Checkpoint, label: str | int | None) -> RewardHead:
    config = checkpoint.config
    names = [str(config.id2label[index]) for index in sorted(config.id2label)]
    good = _class(checkpoint.name, names, label)
    rivals = [] if config.problem_type in ("multi_label_classification", "regression") else range(len(names))
    return RewardHead([good], [index for index in rivals if index != good], [("score", len(names))])


def judge_input(tokenizer: Any, attempt: ScorerInput, rubric: str) -> RewardTokens:
    """The reply comes after all that its rivals share, which is then cached once."""
    parts, question = {"Prompt": attempt.prompt, "Reference": attempt.reference, "Reply": attempt.reply}, rubric
    if attempt.reference is not None:
        question = f"{_BY_REFERENCE} {rubric}"
    shown = "".join(f"{title}:\n{text}\n\n" for title, text in parts.items() if text is not None)
    turn = ("user", f"{shown}{question} Answer Yes or No.")
    ids = encode(tokenizer, render(tokenizer, [turn], add_generation_prompt=True, enable_thinking=False))
    return RewardTokens(ids, [len(ids) - 1])


def judge_head(tokenizer: Any) -> RewardHead:
    """The first token of each way to write yes, against those of no."""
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
