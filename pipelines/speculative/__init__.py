"""Speculative decoding: a drafter proposes a tree, the target verifies it, and an acceptance rule keeps one path.

`drafter.py`, `expander.py` and `tree.py` define the interfaces. `drafters/` and `retrieval/` hold the sources of draft
tokens, `trees/` the tree policies, `acceptance/` the acceptance rules, and `loops/` the decode loops.
"""
