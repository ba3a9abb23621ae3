"""The suites that scripts/bench.py runs: a suite's module has `run()`, which yields rows."""
