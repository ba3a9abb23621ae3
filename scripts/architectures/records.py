"""Architectures for rows of features, and for graphs of them."""

from typing import Any

from architectures.definition import OLDER_FIRST, Architecture, Input, Size

_ROWS = (Input("x", ("batch", "features")),)
_GRAPH = (Input("x", ("nodes", "features")), Input("edges", (2, "edges"), "indices", below="nodes"))
_ONE_ROW = (1, 3, 7)


def _rows(batch: tuple[int, ...], features: int, **options: Any) -> Size:
    return Size({"features": features, **options}, {"batch": batch, "features": (features,)})


def _tiny_graph(**options: Any) -> Size:
    return Size({"features": 9, **options}, {"nodes": (24, 11, 37), "edges": (52, 30, 90), "features": (9,)})


def _graph(nodes: int, edges: int, features: int, **options: Any) -> Size:
    return Size(
        {"features": features, **options}, {"nodes": (nodes, 90), "edges": (edges, 400), "features": (features,)}
    )


ARCHITECTURES = [
    Architecture(
        "policy",
        "records:Policy",
        _ROWS,
        Size({"widths": [17, 64, 64, 6]}, {"batch": _ONE_ROW, "features": (17,)}),
        Size({"widths": [235, 512, 256, 12]}, {"batch": (256, 1), "features": (235,)}),
        {"batch": 4096},
        OLDER_FIRST,
    ),
    Architecture(
        "recommender",
        "records:Recommender",
        (Input("numbers", ("batch", 13)), Input("categories", ("batch", "tables", "bag"), "indices", below="rows")),
        Size(
            {"tables": 4, "rows": 100, "bottom": [13, 32, 8], "top": [32]},
            {"batch": _ONE_ROW, "tables": (4,), "bag": (2,), "rows": (100,)},
        ),
        Size(
            {"tables": 26, "rows": 10000, "bottom": [13, 512, 256, 64], "top": [512, 512, 256]},
            {"batch": (256, 1), "tables": (26,), "bag": (4,), "rows": (10000,)},
        ),
        {"batch": 4096},
        OLDER_FIRST,
    ),
    Architecture(
        "message_passing",
        "records:MessagePassing",
        _GRAPH,
        _tiny_graph(width=16, layers=2),
        _graph(2000, 12000, 16, width=128, layers=4),
        {"nodes": 10000, "edges": 60000},
        OLDER_FIRST,
    ),
    Architecture(
        "graph_attention",
        "records:GraphAttention",
        _GRAPH,
        _tiny_graph(width=16, heads=2, layers=2),
        _graph(2708, 13264, 1433, width=64, heads=8, layers=2),  # the sizes of the Cora graph
        {"nodes": 20000, "edges": 110000},
        OLDER_FIRST,
    ),
    Architecture(
        "random_forest",
        "forests:RandomForest",
        _ROWS,
        _rows(_ONE_ROW, 20, rows=500, n_estimators=100, max_depth=6, min_samples_leaf=3),
        _rows((1000, 1), 30, rows=4000, n_estimators=100, max_depth=12, min_samples_leaf=3),
        {"batch": 20000},
        ("skl2onnx",),
    ),
    Architecture(
        "boosted_trees",
        "forests:BoostedTrees",
        _ROWS,
        _rows(_ONE_ROW, 20, rows=500, n_estimators=100, max_depth=3),
        _rows((1000, 1), 50, rows=2000, n_estimators=300, max_depth=6),
        {"batch": 20000},
        ("skl2onnx",),
    ),
]
