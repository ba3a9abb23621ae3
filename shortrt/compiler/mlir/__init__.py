"""What a compiled function promises its caller: its signature, its effects and its guards."""
