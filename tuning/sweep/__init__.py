"""A search over methods and their options, which ends in a decoder file."""
