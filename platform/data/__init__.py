"""Locating data: local paths and remote addresses."""
