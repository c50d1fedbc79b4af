"""The script that a raylet starts in place of a worker. It has the fork server start the worker, and ends with it.

It runs through a symlink in the server's folder. The symlink has the name of the Ray script that it replaces.
"""

import json
import os
import socket
import sys

if __name__ == "__main__":
    folder, script = os.path.split(sys.argv[0])
    ended, running = os.pipe()
    request = {"argv": [script, *sys.argv[1:]], "env": dict(os.environ), "cwd": os.getcwd()}  # noqa: PTH109
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(f"{folder}/socket")
        socket.send_fds(server, [b" "], [0, 1, 2, running])
        os.close(running)
        server.sendall(json.dumps(request).encode() + b"\n")
        os.read(ended, 1)
