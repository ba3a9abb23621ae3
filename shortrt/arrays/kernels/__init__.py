"""The device kernels behind strided copies. They take sizes and strides at run time: a new shape compiles nothing."""
