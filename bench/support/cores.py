"""Spreads independent runs over the cores."""

import concurrent.futures
import os


def pool() -> concurrent.futures.Executor:
    return concurrent.futures.ProcessPoolExecutor(len(os.sched_getaffinity(0)))
