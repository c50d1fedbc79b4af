"""Methods that draft with a head that was trained on the target's hidden states."""
