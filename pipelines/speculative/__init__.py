"""The speculative family: a drafter proposes a tree, the target checks it in one pass, a rule keeps a path."""
