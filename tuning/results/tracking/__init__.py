"""Logs benches, sweeps and training runs to MLflow. A failure of MLflow never fails the run itself."""

from outrider.tuning.results.tracking.local_store import relocate
from outrider.tuning.results.tracking.store import check_store
from outrider.tuning.results.tracking.tracker import ResultTracker
from outrider.tuning.results.tracking.training import TrainingTracker

__all__ = ["ResultTracker", "TrainingTracker", "check_store", "relocate"]
