"""The engine: its step loop, scheduler, sequences and outputs, and the client through which callers drive it."""
