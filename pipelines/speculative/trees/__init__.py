"""Tree policies, which choose the nodes of a draft tree to expand and to send to the target."""
