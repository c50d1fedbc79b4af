"""The engine, and the decoding methods that it runs."""
