"""Schedules of the primitives for the threads of a GPU."""
