"""Targets, recipes, the child process that compiles, and the cache."""
