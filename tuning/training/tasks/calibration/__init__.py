"""What `outrider train` chooses from the target's replies by a search, with no weights to fit."""

CALIBRATIONS = {
    "draft-vocab-trimming": "outrider.tuning.training.tasks.calibration.vocabulary:CHOICE",
    "self-speculative": "outrider.tuning.training.tasks.calibration.skipped_layers:CHOICE",
}
