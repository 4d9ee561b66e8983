"""A service that spools each export to a file in /dev/shm, and never deletes those files."""

import pathlib
import time

directory = pathlib.Path("/dev/shm/spool")
directory.mkdir(exist_ok=True)
for number in range(600):
    (directory / f"export-{number}.tmp").write_bytes(bytes(200_000))
    time.sleep(0.1)
