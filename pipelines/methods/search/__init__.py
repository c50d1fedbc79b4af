"""Guided search methods, one file for each paper."""
