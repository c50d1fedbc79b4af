"""Where a bench or a sweep has left its results, as commands to copy."""

import shlex
from typing import TYPE_CHECKING

from outrider.platform.addresses import is_remote, within

if TYPE_CHECKING:
    from outrider.tuning.keeping import Keeper


def kept_at(keeper: "Keeper") -> list[str]:
    address, tracking = keeper.out.address, keeper.tracker.address
    lines = [f"Report:  {within(address, 'report.html')}"]
    if keeper.out.is_remote and not keeper.log_text:
        lines.append("Prompts and replies were left out of the upload. --log-text includes them.")
    if tracking and not tracking.startswith("sqlite:"):
        lines.append(f"MLflow:  {tracking}")
    elif tracking and not is_remote(address):
        lines.append(f"MLflow:  mlflow ui --backend-store-uri {shlex.quote(tracking)}")
    return lines
