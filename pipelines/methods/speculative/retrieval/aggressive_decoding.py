"""Input-guided aggressive decoding: copy the prompt from the one place where the end of the reply occurs in it."""

from dataclasses import dataclass

from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.drafter import Drafter, DrafterContext, History
from outrider.pipelines.speculative.retrieval.corpus import TokenCorpus
from outrider.pipelines.speculative.tree import Tree
from outrider.platform.settings.schema import Checked, option


@dataclass(frozen=True)
class Options(Checked):
    """The options of `aggressive-decoding`."""

    draft_length: int = option(
        11, "The most tokens copied in a round. The paper has no limit", low=1, high=256, search=(3, 24)
    )
    max_ngram: int = option(
        32, "The longest suffix of the reply to look for. The authors' code uses 3", low=1, high=1024
    )


class AggressiveDrafter(Drafter):
    """Copies what follows the shortest suffix of the reply that occurs exactly once in the prompt."""

    def __init__(self, options: Options, context: DrafterContext) -> None:
        super().__init__()
        self._options = options
        self._prompts: dict[History, TokenCorpus] = {}

    def draft(self, histories: list[History]) -> list[Tree]:
        return [Tree.chain(self._copy(history)) for history in histories]

    def forget(self, history: History, finished: bool) -> None:
        self._prompts.pop(history, None)

    def _copy(self, history: History) -> list[int]:
        if history not in self._prompts:
            self._prompts[history] = TokenCorpus()
            self._prompts[history].extend(history.tokens[: history.sampler.prompt_length])
        prompt = self._prompts[history]
        for positions in prompt.matches(history.output_tokens[-self._options.max_ngram :]):
            if len(positions) == 1:
                return prompt.read(positions[0], min(self._options.draft_length, history.max_depth))
        return []


register_speculative(
    name="aggressive-decoding",
    summary="Copies the prompt for as long as the reply follows it, and finds the place again after a difference.",
    paper="Ge et al., Lossless Acceleration for Seq2seq Generation with Aggressive Decoding",
    deviations="This is the input-guided variant, and the input is the whole prompt. A prompt starts with "
    "instructions, so copying begins at the first unique match and not at the first token.",
    options=Options,
    drafter=AggressiveDrafter,
)
