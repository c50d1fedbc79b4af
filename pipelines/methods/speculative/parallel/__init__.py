"""Methods in which the drafter and the target compute at the same time."""
