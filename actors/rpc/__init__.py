"""Calls between processes over authenticated TCP connections, which cost far less than Ray's actor calls.

`client` and `server` are the ends that threads use, between the driver and the workers. `async_connection` is the end
for an event loop, between the gateway and the replicas. All of them share `handshake`, `listener` and `framing`.
"""
