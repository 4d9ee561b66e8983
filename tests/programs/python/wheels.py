"""Runs into two leaks of ujson 5.10.0, both of which later releases have mended."""

import time

import ujson


class FullDisk:
    def write(self, text):
        raise OSError


def parse():
    # The decoder does not free its copy of an integer that is too long for 64 bits.
    ujson.loads("9" * 400)


def save():
    # The encoder does not release its output when the file refuses that.
    try:
        ujson.dump("x" * 2000, FullDisk())
    except OSError:
        pass


print("ready", flush=True)
while True:
    for _ in range(5):
        parse()
    save()
    time.sleep(0.005)
