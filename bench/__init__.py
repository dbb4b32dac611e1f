"""Benchmarks: `python -m bench NAME ARGS`. Each module here that has a click `command` is one."""
