"""What each kind of chip offers a kernel."""
