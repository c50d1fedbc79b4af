"""`outrider tune`: searches over methods and their options, and writes the best as a decoder file."""
