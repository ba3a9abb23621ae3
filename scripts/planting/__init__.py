"""Faults to plant in a copy of shortrt, and small models that meet them."""
