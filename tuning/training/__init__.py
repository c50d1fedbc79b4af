"""`outrider train`. `trainer.py` has the one training loop, and `tasks/` has each thing that can be trained."""
