"""The back ends, which implement `Model`: torch, C, Triton, transformers and simulated ones. Start at `loader.py`."""
