"""SuffixDecoding: draft the frequent continuations of a matching suffix. A longer match gives a longer draft."""

import heapq
from dataclasses import dataclass
from itertools import count, islice

from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.drafter import DrafterContext, History, ModelFreeDrafter
from outrider.pipelines.speculative.retrieval.corpus import SEPARATOR, Positions, TokenCorpus
from outrider.pipelines.speculative.tenants import PerTenant
from outrider.pipelines.speculative.tree import Node, Tree
from outrider.platform.settings.schema import Checked, option


@dataclass(frozen=True)
class Options(Checked):
    """The options of `suffix-decoding`."""

    draft_length: int = option(11, "The most tokens drafted in a round", low=1, high=256, search=(2, 24))
    max_spec_factor: float = option(1.0, "The tokens drafted for each token matched", low=0, high=256, search=(0.5, 4))
    max_spec_offset: float = option(0.0, "A constant that is added to the number of tokens drafted", low=-256, high=256)
    min_token_prob: float = option(
        0.1, "Draft a token only if its path has at least this estimated probability", low=0, high=1, search=(0.05, 0.6)
    )
    tree: bool = option(False, "Grow a tree best first, instead of a chain", search=[False, True])
    max_match: int = option(64, "The longest suffix to look for, in tokens", low=1, high=1024)
    corpus_tokens: int = option(200_000, "How many tokens of earlier replies to keep, if any", low=0, high=1 << 28)


class SuffixDrafter(ModelFreeDrafter):
    """Drafts from the request's own text or from the tenant's earlier replies, whichever promises more tokens."""

    def __init__(self, options: Options, context: DrafterContext) -> None:
        super().__init__()
        self._options = options
        self._texts: dict[History, TokenCorpus] = self.per_request(TokenCorpus)
        self._replies = PerTenant(TokenCorpus)

    def forget(self, history: History, finished: bool) -> None:
        super().forget(history, finished)
        if finished:
            self._replies[history].extend([*history.output_tokens, SEPARATOR])
            self._replies[history].drop_oldest(self._options.corpus_tokens)

    def draft_one(self, history: History) -> Tree:
        options, drafts = self._options, []
        self._texts[history].sync(history.tokens, history.num_assumed_tokens)
        for corpus in (self._texts[history], self._replies[history]):
            matches = corpus.matches(history.tokens[-options.max_match :])
            for length in range(len(matches), 0, -1):  # ties go to the request's own text and the longer match
                # A shorter suffix adds nothing unless it occurs in more places.
                if length == len(matches) or len(matches[length - 1]) > len(matches[length]):
                    budget = int(options.max_spec_factor * length + options.max_spec_offset)
                    budget = min(budget, options.draft_length, history.max_nodes)
                    drafts.append(self._grow(corpus, matches[length - 1], budget, history.max_depth))
        return Tree.from_nodes(max(drafts, key=lambda nodes: sum(node.value for node in nodes), default=[]))

    def _grow(self, corpus: TokenCorpus, positions: Positions, budget: int, max_depth: int) -> list[Node]:
        nodes: list[Node] = []
        queue: list[tuple[float, int, Node, Positions]] = []
        node, order = Node(SEPARATOR), count()
        while len(nodes) < budget:
            successors = corpus.successors(positions) if node.depth < max_depth else {}
            for token, after in islice(successors.items(), budget if self._options.tree else 1):
                child = node.add(token, len(after) / len(positions))
                if child.value >= self._options.min_token_prob:
                    heapq.heappush(queue, (-child.value, next(order), child, after))
            if not queue:
                break
            _, _, node, positions = heapq.heappop(queue)
            nodes.append(node)
        return nodes


register_speculative(
    name="suffix-decoding",
    summary="Drafts frequent continuations from the request's own text and from earlier replies.",
    paper="Oliaro et al., SuffixDecoding",
    deviations="The counts come from lists of occurrences, not from suffix tries. A lookup scans the corpus, which by "
    "default keeps the latest 200,000 tokens of replies.",
    options=Options,
    drafter=SuffixDrafter,
)
