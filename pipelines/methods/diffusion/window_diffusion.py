"""Window-Diffusion: compute the nearest masks, read the next ones from the cache, and drop the rest from the input."""

from outrider.pipelines.diffusion.canvas import Canvas, DecodeWindow
from outrider.pipelines.diffusion.parts import BlockPolicy, CachePolicy, RowPlan, diffusion_part
from outrider.pipelines.registry.diffusion import register_diffusion
from outrider.platform.settings.schema import option


@diffusion_part("windowed")
class WindowedBlocks(BlockPolicy):
    """Opens the first `active_masks` masks, and shows the model only the first `window_masks`."""

    attention, is_stateful, shows_suffix = "full", True, False

    active_masks: int = option(16, "How many masks are open; 32 suits Dream", low=1, search=(8, 32))
    window_masks: int = option(64, "How many masks the model is shown; 128 suits Dream", low=1, search=(32, 128))
    phase_rounds: int = option(32, "Rounds between window moves and cache refreshes", low=1, search=(4, 32))

    def begin(self) -> None:
        self._end = self._age = 0

    def advance(self, canvas: Canvas) -> DecodeWindow:
        masks = canvas.mask_positions(range(len(canvas)))

        def after(count: int) -> int:
            return int(masks[count]) if count < len(masks) else len(canvas)

        active = range(canvas.first_mask, after(self.active_masks))
        if self._age == self.phase_rounds or active.stop > self._end:
            self._end, self._age = max(active.stop, after(self.window_masks)), 0
        self._age += 1
        return DecodeWindow((active,), self._end)


@diffusion_part("phased")
class PhasedCache(CachePolicy):
    """Makes a full pass at the start of a phase. Other rounds compute the open masks and the phase's decoded text."""

    attention, is_stateful, computes_suffix = "full", True, False

    phase_rounds: int = option(32, "Rounds between window moves and cache refreshes", low=1, search=(4, 32))

    def begin(self) -> None:
        self._start = self._end = self._age = 0

    def plan_rows(self, canvas: Canvas, window: DecodeWindow) -> RowPlan:
        if self._age < self.phase_rounds and window.end == self._end:
            self._age += 1
            return RowPlan(range(self._start, window.span.stop), cached=window.span)
        self._start, self._end, self._age = window.span.start, window.end, 1
        return RowPlan(range(window.end), cached=range(window.end))


register_diffusion(
    "window-diffusion",
    "Shows the model a window of the masks, and computes only the nearest of them.",
    "Window-Diffusion",
    deviations="Rows are consecutive here, so older text among the active masks is computed with them. A phase also "
    "ends early if its window runs short of masks, which faster commit rules than the paper's can bring about.",
    blocks="windowed",
    cache="phased",
)
