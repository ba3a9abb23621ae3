"""The device kernels behind strided copies and casts. They take sizes at run time, so a new shape compiles nothing."""
