"""Reads a number of rounds, does so many of the work that its argument names, and exits."""

import json
import sys

from service import app

rows = [{"id": index, "name": str(index) * 5, "tags": [index / 3, None]} for index in range(300)]
client = app.test_client()
work = {"json": lambda: json.loads(json.dumps(rows)), "flask": lambda: client.get("/health")}[sys.argv[1]]
print("ready", flush=True)
for _ in range(int(input())):
    work()
