"""A service that prices orders. It remembers each price under a key that never comes again."""

import json
import time

prices: dict[int, str] = {}


def price(order: int) -> str:
    return json.dumps({"order": order, "lines": list(range(400))})


def handle(order: int) -> None:
    prices[order] = price(order)


for number in range(120_000):
    handle(number)
    time.sleep(0.005)
