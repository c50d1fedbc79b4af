"""Typed settings: how they are declared and checked, and the YAML and plug-in files that they come from."""
