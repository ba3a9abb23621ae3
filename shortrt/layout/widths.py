"""Layouts where the width of an element matters: bitcasts, and elements that share a byte."""

from shortrt.layout.strided import Layout, extent, make_layout


def bitcast_layout(layout: Layout, from_bits: int, to_bits: int) -> Layout:
    """The layout of the same bytes as elements of another width. As in `ndarray.view`, the last axis is rescaled."""
    if from_bits == to_bits:
        return layout
    shape, strides, offset = layout.shape, layout.strides, layout.offset
    problem = f"Cannot bitcast {layout} from {from_bits}-bit to {to_bits}-bit elements"
    if not shape:
        raise ValueError(f"{problem}: it has no axis to rescale. Call .reshape(1) first.")
    if shape[-1] * from_bits % to_bits:
        raise ValueError(f"{problem}: its last axis holds {shape[-1] * from_bits} bits, no multiple of {to_bits}.")
    sizes = (*shape[:-1], shape[-1] * from_bits // to_bits)
    if 0 in shape:
        return Layout(sizes)
    if shape[-1] != 1 and strides[-1] != 1:
        raise ValueError(f"{problem}: its last axis is not contiguous. Call .contiguous() first.")
    steps = [stride for size, stride in zip(shape[:-1], strides[:-1], strict=True) if size != 1]
    if any(step * from_bits % to_bits for step in (offset, *steps)):
        raise ValueError(f"{problem}: its rows do not start on whole elements. Call .copy() first.")
    return make_layout(sizes, (*(s * from_bits // to_bits for s in strides[:-1]), 1), offset * from_bits // to_bits)


def splits_byte(view: Layout, parent: Layout) -> bool:
    """Whether a view of 4-bit elements holds one half of a byte whose other half is an element of `parent`."""
    if 0 in view.shape:
        return False
    axes = sorted((abs(s), n) for n, s in zip(view.shape, view.strides, strict=True) if n > 1 and s)
    low, high = extent(view)
    run = 1
    while axes and axes[0][0] == run:
        run *= axes.pop(0)[1]
    if low % 2 or any(stride % 2 for stride, _ in axes):
        return True
    # An odd run is whole only as the end of an array with an odd count, where the other half is padding.
    return run % 2 == 1 and (bool(axes) or high != extent(parent)[1])
