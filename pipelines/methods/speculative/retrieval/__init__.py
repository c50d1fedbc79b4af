"""Methods that draft without a model, from text and counts that they have seen."""
