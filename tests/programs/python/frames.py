"""Allocates in every kind of frame, and tells the stack that the interpreter itself sees each time.

Each block has a size of its own. A line of input names the function that is to run.
"""

import asyncio
import ctypes
import itertools
import json
import mmap
import os
import sys
import threading
import time

# ctypes releases the GIL around each call.
malloc = ctypes.CDLL(None).malloc
sizes = itertools.count(1 << 20, 4096)
kept = []


def tell(size):
    frame, stack = sys._getframe(1), []
    while frame:
        code = frame.f_code
        stack.append([getattr(code, "co_qualname", code.co_name), code.co_filename, frame.f_lineno])
        frame = frame.f_back
    print("stack", json.dumps([size, stack[::-1]]), flush=True)
    return size


def keep():
    malloc(tell(next(sizes)))


class Größe:
    def __init__(self, is_due):
        if is_due:
            keep()

    @property
    def 大小(self):
        return sorted([0], key=lambda _: keep())


def generator():
    yield
    yield keep()


def delegate():
    yield from generator()


async def handler():
    await asyncio.sleep(0)
    keep()


async def server():
    await asyncio.gather(handler(), handler())


def construct():
    # By the last round the interpreter has specialized this call.
    for round in range(1000):
        Größe(round == 999)


def recurse(depth):
    return recurse(depth - 1) if depth else keep()


def everything():
    Größe(False).大小
    list(delegate())
    asyncio.run(server())
    construct()
    thread = threading.Thread(target=construct)
    thread.start()
    thread.join()
    recurse(40)
    kept.append(compile("\n" * 300 + "keep()", "<far down>", "exec"))
    exec(kept[-1])


def mapping():
    kept.append(mmap.mmap(-1, tell(next(sizes))))


def too_deep():
    recurse(400)


def passing_code():
    for number in range(50):
        exec(compile("\n" * number + "keep()", f"<passing {number}>", "exec"))


def new_library():
    ctypes.CDLL(sys.argv[1]).in_first(malloc, tell(next(sizes)))


def greenlets():
    import greenlet

    def task():
        keep()
        main.switch()
        recurse(2)

    main, tasks = greenlet.getcurrent(), [greenlet.greenlet(task) for _ in range(2)]
    for each in tasks + tasks:
        each.switch()


def fork():
    if os.fork():
        os.wait()
        sys.exit()
    print("child", os.getpid(), flush=True)


def spin():
    def turn(_):
        until = time.process_time() + 0.3
        while time.process_time() < until:
            sum(range(1000))

    tell(0), sorted([0], key=turn)


print("ready", flush=True)
for line in sys.stdin:
    globals()[line.strip()]()
    print("done", flush=True)
# The blocks must still be there when the trace ends.
os._exit(0)
