"""Devices, storage, barriers, transfers and VM modules: the only user of `iree.runtime`."""
