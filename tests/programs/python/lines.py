"""Keeps objects of every size from a few lines. Under tracemalloc it tells what each line holds.

A line of input names the function that is to run.
"""

import ctypes
import dis
import os
import sys
import time
import tracemalloc

kept = []
reader, writer = os.pipe()


def temporaries(round):
    return [f"{round} {index}" * 9 for index in range(120)]


def strings(round):
    return [f"{round} {index}" * 9 for index in range(50)]


def large(round):
    return bytes(4000)


def shrunk(round):
    # malloc serves the buffer, and keeps it when it has been cut down to a small object.
    return [os.write(writer, b"x" * 400) and os.read(reader, 8192) for _ in range(8)]


def grown(round):
    return [bytearray().__iadd__(b"y" * 200).__iadd__(b"z" * 600) for _ in range(4)]


def work():
    for round in range(1500):
        temporaries(round)
        kept.append([strings(round), large(round), shrunk(round), grown(round)])


def tell():
    held = {stat.traceback[0].lineno: stat.size for stat in tracemalloc.take_snapshot().statistics("lineno")}
    for function in temporaries, strings, large, shrunk, grown:
        line = max(line or 0 for _, line in dis.findlinestarts(function.__code__))
        print("truth", f"{function.__name__}:{line}", held.get(line, 0))


def release():
    kept.clear()


def pointers():
    table = (ctypes.c_void_p * 10)()
    for domain in 1, 2:
        ctypes.pythonapi.PyMem_GetAllocator(domain, ctypes.byref(table, 40 * (domain - 1)))
    print("pointers", list(table))


def leak():
    while True:
        temporaries(0)
        kept.append(strings(0))
        time.sleep(0.01)


def leak_large_too():
    while True:
        kept.append([strings(0), b"x" * (30_000 + len(kept) % 2)])
        time.sleep(0.01)


start, stop = tracemalloc.start, tracemalloc.stop
print("ready", flush=True)
for line in sys.stdin:
    globals()[line.strip()]()
    print("done", flush=True)
os._exit(0)
