"""Benches, sweeps and training in MLflow. A tracker that fails never fails the work."""

from outrider.tuning.tracking.local import relocate
from outrider.tuning.tracking.store import check_store
from outrider.tuning.tracking.tracker import Tracker
from outrider.tuning.tracking.training import TrainingTracker

__all__ = ["Tracker", "TrainingTracker", "check_store", "relocate"]
