"""A module or a package for each thing that `outrider train` can train."""
