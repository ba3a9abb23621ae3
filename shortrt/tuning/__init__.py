"""Choosing the fastest of several builds."""
