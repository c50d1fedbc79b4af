"""Methods that draft with a separate, smaller language model."""
