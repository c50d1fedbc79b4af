"""The server on Ray Serve. Each replica runs one engine, and one gateway answers HTTP and routes to the replicas.

`application` builds the Serve application for `serve run` and `serve deploy`. `standalone` is `outrider serve`.
"""
