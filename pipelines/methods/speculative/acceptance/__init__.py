"""Methods whose contribution is an acceptance rule."""
