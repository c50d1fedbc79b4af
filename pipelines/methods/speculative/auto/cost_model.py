"""What a round's work is worth. Time is priced in tokens: those that it would yield at the recent rate."""

from itertools import accumulate

from outrider.platform.profiling.cost import CostTable

_LONGEST_CHAIN = 6
_DOUBT = 0.1  # a predicted saving under this share of a step is within the curves' own error


class SpeculationCostModel:
    """For one round of one batch. It reads the stored curves and never the clock, so a run repeats."""

    def __init__(self, target: CostTable, sequences: int, context: float, max_nodes: int, speedup: float) -> None:
        self._target, self._sequences, self._context = target, sequences, context
        self.plain_seconds = self.verify_seconds(0)
        self._rate = speedup * sequences / self.plain_seconds
        self._prices = [
            self._rate * (self.verify_seconds(nodes) - self.plain_seconds) for nodes in range(max_nodes + 1)
        ]
        # No tree, whatever its size, pays less than this for each of its nodes.
        self.min_node_cost = min((price / nodes for nodes, price in enumerate(self._prices) if nodes), default=1.0)

    def verify_seconds(self, nodes: int) -> float:
        return self._target(self._sequences + nodes, self._sequences, self._context)

    def best_size(self, values: list[float]) -> tuple[int, float]:
        """How many of these nodes, given best first, to verify, and the profit in tokens."""
        profits = [gain - price for gain, price in zip(accumulate(values, initial=0.0), self._prices, strict=False)]
        profit = max(profits)
        return profits.index(profit), profit

    def draft_seconds(self, draft: CostTable, rows: int) -> float:
        return draft(rows, min(rows, self._sequences), self._context)

    def in_tokens(self, seconds: float) -> float:
        return self._rate * seconds

    def saving_per_token(self, draft: CostTable, acceptance: float) -> float:
        """Seconds that the best fixed chain of the draft model would save on each token of a sequence."""
        count, step = self._sequences, self.draft_seconds(draft, self._sequences)
        yields = accumulate(acceptance**depth for depth in range(_LONGEST_CHAIN + 1))
        best = min(
            (length * step + self.verify_seconds(length * count)) / tokens for length, tokens in enumerate(yields)
        )
        return (self.plain_seconds - best) / count if best < (1 - _DOUBT) * self.plain_seconds else 0.0
