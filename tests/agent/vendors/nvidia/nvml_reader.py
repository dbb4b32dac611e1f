"""Reads the cards once for each line of input, which gives the time on the driver's clock."""

import sys
import threading

import msgspec

from agent.model import cards
from agent.vendors.nvidia import card_health, nvml


def main():
    now = 0.0
    try:
        driver = nvml.Driver(card_health.Timing(answer=float(sys.argv[1])), lambda: now)
    except cards.CardsError as error:
        sys.exit(str(error))
    for line in sys.stdin:
        now = float(line)
        print(msgspec.json.encode([*driver.read(), threading.active_count()]).decode(), flush=True)


if __name__ == "__main__":
    main()
