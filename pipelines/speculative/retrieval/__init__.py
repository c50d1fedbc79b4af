"""Drafting without a model: indexes of earlier text, and the drafters that several methods build on."""
