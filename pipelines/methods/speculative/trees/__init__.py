"""Methods whose contribution is the shape of the draft tree."""
