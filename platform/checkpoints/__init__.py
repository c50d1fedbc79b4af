"""Finding, checking and reading a model's files, in a folder or on the hub. Start at `checkpoint.py`."""
