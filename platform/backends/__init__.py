"""What carries out the model operation: torch, C, or transformers itself."""
