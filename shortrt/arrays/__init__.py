"""DeviceArray, its creation, strided copies, interop and printing."""
