"""The types in which weights are stored."""
