"""The oracle denoiser, which answers the list tasks exactly and has no weights."""
