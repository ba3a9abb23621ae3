"""Each operator, rewritten into simpler ones and at last into primitives by one function."""
