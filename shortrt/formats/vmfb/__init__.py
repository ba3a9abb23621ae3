"""What a .vmfb says of itself, read without IREE, which trusts the file."""
