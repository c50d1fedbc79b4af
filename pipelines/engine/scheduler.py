"""How many prompt tokens one step may prefill, so that a long prompt does not stall the replies beside it."""

_MIN_TOKENS = 8  # at a long context on a CPU, twice as many can take a whole step
_LONGER_BY = 4  # a prompt does not wait for one that has this many times its length still to prefill


class PrefillBudget:
    """The budget follows the measured time of a step, which grows with the context and differs between machines."""

    def __init__(self, chunk: int, max_step_s: float | None) -> None:
        """With no `max_step_s`, every chunk has `chunk` tokens, and no decision depends on the clock."""
        self._chunk, self._max_step_s = chunk, max_step_s
        self._decode_s = 0.0  # of the latest step that prefilled nothing
        self._min_tokens = min(chunk, _MIN_TOKENS)
        self._tokens = chunk if max_step_s is None else self._min_tokens

    def limits_steps(self, running: int) -> bool:
        """Whether steps must be kept short. A sequence that runs alone stalls no other."""
        return self._max_step_s is not None and running > 1

    def has_room(self, prompt_tokens: int, backlogs: list[int]) -> bool:
        """Whether a prompt may start beside running sequences that have `backlogs` tokens still to prefill."""
        if self._max_step_s is not None:
            backlogs = [backlog for backlog in backlogs if backlog < _LONGER_BY * prompt_tokens]
        return sum(backlogs) < self._tokens

    def chunk_size(self, running: int, prefilling: int) -> int:
        """The next chunk's tokens, for one of the `prefilling` sequences among those `running`."""
        if not self.limits_steps(running):
            return self._chunk
        return max(self._min_tokens, self._tokens // max(1, prefilling))

    def record(self, prefilled: int, seconds: float) -> None:
        """Fits the budget to a step's time. If decoding alone is over the limit, prefill may take as long again."""
        if self._max_step_s is None or seconds <= 0:
            return
        if not prefilled:
            self._decode_s = seconds
            return
        allowed_s = max(self._max_step_s, 2 * self._decode_s)
        fitting = int(prefilled * allowed_s / seconds)
        # A short step is mostly fixed cost, so it says only that at least so many tokens fit.
        tokens = fitting if seconds > allowed_s else max(fitting, self._tokens)
        self._tokens = min(self._chunk, max(self._min_tokens, tokens))
