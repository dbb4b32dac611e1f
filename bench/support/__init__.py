"""The load generators, stand-ins and meters that the benchmarks share."""
