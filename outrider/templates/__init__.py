"""The files that `outrider new` copies: a complete plug-in of each kind."""
