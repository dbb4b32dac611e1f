"""Admission: turns any way of asking for a GPU into one intent per container."""
