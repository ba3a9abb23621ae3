"""The parts of `scripts/gpu_bundle.py`."""
