"""Schedules of the primitives for the vectors and caches of a CPU."""
