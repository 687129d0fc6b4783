"""Runs the cells on stdin in a real ipykernel, and prints each one's messages as JSON."""

import json
import sys

from jupyter_client.manager import start_new_kernel

manager, client = start_new_kernel(startup_timeout=250)
cells = []
for code in json.load(sys.stdin):
    messages = []
    client.execute_interactive(code, output_hook=messages.append, allow_stdin=False)
    cells.append([(message["msg_type"], message["content"]) for message in messages])
manager.shutdown_kernel(now=True)
print(json.dumps(cells))
