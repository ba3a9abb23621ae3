"""Changes to IREE's own IR, between its phases, wherever it would compute a wrong value."""
