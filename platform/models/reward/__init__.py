"""Scorers for guided search: reward models, judges and Python functions, behind one interface."""
