"""Reward models, judges and functions, behind one interface."""
