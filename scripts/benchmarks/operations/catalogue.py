"""Every case by name, as in `CASES["reduce.sum_rows"]`. A case gives its `model()` and its `feed()`."""

from benchmarks.operations import layers, primitives

_FAMILIES = {
    "elementwise": primitives.ELEMENTWISE,
    "map": primitives.INDEX_MAPS,
    "gather": primitives.GATHERS,
    "reduce": primitives.REDUCTIONS,
    "scan": primitives.SCANS,
    "scatter": primitives.SCATTERS,
    "sort": primitives.SORTS,
    "control": primitives.CONTROL_FLOW,
    "product": layers.PRODUCTS,
    "conv": layers.CONVOLUTIONS,
    "window": layers.WINDOWS,
    "norm": layers.NORMS,
    "sequence": layers.SEQUENCES,
}
CASES = {f"{family}.{case.name}": case for family, cases in _FAMILIES.items() for case in cases}
