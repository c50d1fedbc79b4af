"""How the checkpoints of diffusion language models are recognised, and mapped to the native architectures."""
