"""Running a program over every row of a dataset, into a folder of results that survives being killed."""

from shortrt.tools.batch.running import batch

__all__ = ["batch"]
