"""Input-guided aggressive decoding: copy the prompt from the one place where the end of the reply occurs in it."""

from dataclasses import dataclass

from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.drafter import DrafterContext, History, ModelFreeDrafter
from outrider.pipelines.speculative.retrieval.corpus import TokenCorpus
from outrider.pipelines.speculative.tree import Tree
from outrider.platform.settings.schema import Checked, option


@dataclass(frozen=True)
class Options(Checked):
    """The options of `aggressive-decoding`."""

    draft_length: int = option(11, "The longest copy. The paper has no limit", low=1, high=256, search=(3, 24))
    max_ngram: int = option(32, "The longest suffix of the reply to look for. The authors use 3", low=1, high=1024)


class AggressiveDrafter(ModelFreeDrafter):
    """Copies what follows the shortest suffix of the reply that occurs exactly once in the prompt."""

    def __init__(self, options: Options, context: DrafterContext) -> None:
        super().__init__()
        self._options = options
        self._prompts: dict[History, TokenCorpus] = self.per_request(TokenCorpus)

    def draft_one(self, history: History) -> Tree:
        if not (prompt := self._prompts[history]).size:
            prompt.extend(history.tokens[: history.sampler.prompt_length])
        for positions in prompt.matches(history.output_tokens[-self._options.max_ngram :]):
            if len(positions) == 1:
                return Tree.chain(prompt.read(positions[0], min(self._options.draft_length, history.max_depth)))
        return Tree()


register_speculative(
    name="aggressive-decoding",
    summary="Copies the prompt for as long as the reply follows it, and finds the place again after a difference.",
    paper="Ge et al., Lossless Acceleration for Seq2seq Generation with Aggressive Decoding",
    deviations="This is the input-guided variant, and the input is the whole prompt. A prompt starts with "
    "instructions, so copying begins at the first unique match and not at the first token.",
    options=Options,
    drafter=AggressiveDrafter,
)
