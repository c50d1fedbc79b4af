"""A process reward model, trained on steps that are labelled by rolling them out."""
