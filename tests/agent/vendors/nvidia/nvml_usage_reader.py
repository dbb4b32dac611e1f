"""Meters the cards that each line of input names."""

import sys
import threading

import msgspec
import pynvml

from agent.model import cards
from agent.vendors.nvidia import nvml_usage


def main():
    pynvml.nvmlInit()
    meter = nvml_usage.Meter(float(sys.argv[1]))
    for line in sys.stdin:
        pynvml.nvmlDeviceGetCount()  # makes the stand-in read its cards again
        found = meter.processes(line.split())
        unsampled = [
            its.pid for on_card in found.values() for its in on_card if isinstance(its, cards.Unsampled)
        ]
        print(msgspec.json.encode([found, threading.active_count(), unsampled]).decode(), flush=True)


if __name__ == "__main__":
    main()
