"""Time as an engine sees it. A simulation puts its own clock in this one's place."""

import time


class Clock:
    def now(self) -> float:
        """Seconds, from any origin."""
        return time.perf_counter()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)
