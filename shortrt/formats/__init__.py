"""One reader for each file format. Nothing here needs a device."""
