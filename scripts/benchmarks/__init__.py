"""The suites that scripts/bench.py runs: each module has `run()`, which yields rows."""
