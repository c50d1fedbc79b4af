"""ADED: a trigram table adapts to the target's replies, and each draft is a Monte Carlo tree search of that table."""

import math
from collections import Counter, OrderedDict
from dataclasses import dataclass

from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.drafter import DrafterContext, History, ModelFreeDrafter, Sync
from outrider.pipelines.speculative.retrieval.corpus_index import check_index, read_index
from outrider.pipelines.speculative.retrieval.suffix_automaton import CorpusIndex, SuffixMatch
from outrider.pipelines.speculative.tenants import PerTenant
from outrider.pipelines.speculative.tree import Node, Tree
from outrider.platform.settings.schema import Checked, option

_SUCCESSORS, _CONTEXTS = 12, 50_000  # the most that a tenant's table keeps
_INCREMENT, _CEILING = 0.25, 3.0  # for a trigram's weight, which starts as its probability in the corpus
_C1, _C2 = 32, 8  # PUCT's constants


@dataclass(frozen=True)
class Options(Checked):
    """The options of `aded`."""

    nodes: int = option(7, "The tokens in the draft tree. The authors use 24 paths", low=1, high=256, search=(2, 24))
    max_depth: int = option(4, "The greatest depth of the draft tree", low=1, high=64, search=(2, 8))
    searches: int = option(32, "The number of simulations for each draft. The authors use 150", low=1, high=4096)
    corpus: str | None = option(None, "An index that `outrider index` wrote, whose trigrams the table starts with")


class TrigramTable:
    """Weights for the successors of each pair of tokens. The least recently used pair is evicted first."""

    def __init__(self, corpus: CorpusIndex | None) -> None:
        self._corpus, self._rows = corpus, OrderedDict[tuple[int, int], dict[int, float]]()

    def after(self, first: int, second: int) -> dict[int, float]:
        """The weight of each token that may follow the pair."""
        if (row := self._rows.pop((first, second), None)) is None:
            row = {}
            if self._corpus and (match := self._corpus.advance(SuffixMatch(), (first, second))).length == 2:
                row = {token: share for token, share, _ in self._corpus.successors(match.state, _SUCCESSORS)}
        self._rows[first, second] = row
        if len(self._rows) > _CONTEXTS:
            self._rows.popitem(last=False)
        return row

    def reinforce(self, first: int, second: int, token: int) -> None:
        row = self.after(first, second)
        if token not in row and len(row) == _SUCCESSORS:
            del row[min(row, key=row.__getitem__)]
        row[token] = min(row.get(token, 0.0) + _INCREMENT, _CEILING)


class AdedDrafter(ModelFreeDrafter):
    """Drafts by Monte Carlo tree search over the tenant's trigram table."""

    def __init__(self, options: Options, context: DrafterContext) -> None:
        super().__init__()
        corpus = None if options.corpus is None else read_index(options.corpus, context.vocab_size)
        self._options, self._tables = options, PerTenant(lambda: TrigramTable(corpus))

    def observe(self, history: History, sync: Sync) -> None:
        table, tokens = self._tables[history], history.tokens
        for end in range(max(sync.keep_length, 2), len(tokens)):
            table.reinforce(*tokens[end - 2 : end + 1])

    def draft_one(self, history: History) -> Tree:
        """Drafts the most visited nodes. A path's reward is the sum of its trigrams' probabilities."""
        if len(history.tokens) < 2:
            return Tree()
        options, table, root = self._options, self._tables[history], Node(history.tokens[-1])
        visits, rewards = Counter[Node](), dict[Node, float]()

        def select(node: Node) -> Node:
            exploration = (_C1 + math.log((visits[node] + _C2 + 1) / _C2)) * math.sqrt(visits[node] + 1)
            return max(
                node.children.values(),
                key=lambda c: rewards.get(c, 0.0) / max(visits[c], 1) + exploration * c.chance / (1 + visits[c]),
            )

        for _ in range(options.searches):
            path = [root]
            while (node := path[-1]).depth < min(options.max_depth, history.max_depth):
                if not visits[node]:
                    row = table.after(node.parent.token if node.parent else history.tokens[-2], node.token)
                    for token, weight in row.items():
                        node.add(token, weight / sum(row.values()))
                if not node.children:
                    break
                path.append(select(node))
            reward = sum(node.chance for node in path[1:])
            visits.update(path)
            rewards |= {node: rewards.get(node, 0.0) + reward for node in path}
        return Tree.from_nodes([node for node, _ in visits.most_common(1 + min(options.nodes, history.max_nodes))][1:])


register_speculative(
    name="aded",
    summary="Drafts by searching a trigram table, which starts from a corpus and adapts to the requests.",
    paper="Liu et al., Adaptive Draft-Verification for Efficient Large Language Model Decoding",
    deviations="A simulation descends by PUCT to the full depth with no random rollout, so a run repeats. Each "
    "trigram of a prompt or a reply is reinforced once, whereas the authors' code adds a little to the trigrams of "
    "the last 16 tokens in every round. The corpus is optional.",
    options=Options,
    drafter=AdedDrafter,
    check=lambda options, target: check_index(options.corpus, target),
)
