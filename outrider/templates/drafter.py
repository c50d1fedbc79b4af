"""A drafter for outrider. Whatever it drafts, the reply stays that of plain decoding."""

from dataclasses import dataclass, replace

from outrider.parts import Checked, Drafter, History, Target, Tree, drafter, option


@dataclass(frozen=True)
class Options(Checked):
    """The method's options, which users set with --set NAME=VALUE."""

    draft_length: int = option(4, "The most tokens copied in a round", low=1, high=64, search=(1, 12))


@drafter("my-method", Options)
class Recent(Drafter):
    """Copies what followed the last token at that token's previous occurrence."""

    def __init__(self, options: Options, target: Target) -> None:
        super().__init__()  # for hidden states or attention weights, set self.needs after this, and define observe
        self.options = options

    def draft(self, histories: list[History]) -> list[Tree]:
        return [self.copy(history) for history in histories]

    def copy(self, history: History) -> Tree:
        tokens, length = history.tokens, min(self.options.draft_length, history.max_depth)
        for start in range(len(tokens) - 1, 0, -1):
            if tokens[start - 1] == tokens[-1]:
                return replace(Tree.chain(tokens[start : start + length]), counts={"matches": 1})
        return Tree()
