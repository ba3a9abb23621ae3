"""An array as a picture: a histogram and a heat map, for notebooks and for `shortrt inspect --plot`."""

import base64
import html
import io
import math
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from shortrt.arrays.printing import facts
from shortrt.arrays.summary import Summary, real_values, show, summarize
from shortrt.dtypes import Array
from shortrt.errors import Error, require
from shortrt.layout.chunks import flat_chunks

_BINS = 64
_CELLS = 192  # along each side of the heat map, which leaves every cell at least a pixel
_NAN_COLOUR, _INF_COLOUR = "#ff00d4", "#111111"


def to_html(x: Any) -> str:
    """The array's facts and statistics, and its picture if matplotlib is installed."""
    rows, picture = facts(x), ""
    try:
        x.wait()
        summary = summarize(x)
    except Error as error:
        rows["failed"] = str(error)
    else:
        rows["values"] = str(summary)
        try:
            png = draw(flat_chunks(x), x.shape, summary) if x.size else b""
        except Error as error:
            rows["picture"] = str(error)
        else:
            data = base64.b64encode(png).decode()
            picture = data and f'<img alt="Histogram and heat map" src="data:image/png;base64,{data}">'
    left = 'style="text-align:left"'
    cells = "".join(
        f"<tr><th {left}>{name}</th><td {left}>{html.escape(text)}</td></tr>" for name, text in rows.items()
    )
    return f"<div><strong>DeviceArray</strong><table>{cells}</table>{picture}</div>"


def draw(
    chunks: Iterable[Array], shape: tuple[int, ...], summary: Summary, title: str = "", form: str = "png"
) -> bytes:
    """The picture of a non-empty array that comes as flat pieces in C order. Every element counts, so no NaN hides."""
    figure = require("matplotlib.figure", "plot").Figure(figsize=(10, 3.8), dpi=100, layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(2, 3))
    tally = _Tally(shape, summary)
    for chunk in chunks:
        tally.add(real_values(chunk).astype(np.float64, copy=False))
    _draw_histogram(left, tally)
    _draw_heat_map(figure, right, tally, len(shape))
    figure.suptitle("\n".join(filter(None, (title, str(summary)))), fontsize=10, parse_math=False)
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in a script that the font lacks
        figure.savefig(file, format=form)
    return file.getvalue()


class _Tally:
    """Histogram counts, and totals for each cell of the array seen as a matrix whose columns are its last axis."""

    def __init__(self, shape: tuple[int, ...], summary: Summary) -> None:
        lengths = [n for n in shape if n != 1] or [1]
        self.rows, self.columns = math.prod(lengths[:-1]), lengths[-1]
        self.block = (-(-self.rows // _CELLS), -(-self.columns // _CELLS))
        self.grid = (-(-self.rows // self.block[0]), -(-self.columns // self.block[1]))
        self.sums, self.counts, self.nans, self.infs = np.zeros((4, math.prod(self.grid)))
        low, high = (0, 0) if math.isnan(summary.min) else (summary.min, summary.max)
        # Near the ends of float64's range matplotlib's arithmetic overflows, so values are drawn in a larger unit.
        largest = max(abs(low), abs(high))
        self.unit = 1.0 if largest == 0 or 1e-100 < largest < 1e100 else float(largest)
        self.low, self.high = low / self.unit, high / self.unit
        if isinstance(low, int) and high - low < _BINS and largest < 2**40:
            self.edges = np.arange(low - 0.5, high + 1)
        else:
            flat = self.high - self.low <= 1e-9 * abs(self.high)
            margin = max(abs(self.high) / 2, 0.5) if flat else 0
            self.edges = np.linspace(self.low - margin, self.high + margin, _BINS + 1)
        self.histogram = np.zeros(len(self.edges) - 1)
        self._seen = 0

    def add(self, values: Array) -> None:
        row, column = np.divmod(np.arange(self._seen, self._seen + values.size), self.columns)
        cells, size = row // self.block[0] * self.grid[1] + column // self.block[1], self.sums.size
        self._seen += values.size
        if not (finite := np.isfinite(values)).all():
            self.nans += np.bincount(cells[np.isnan(values)], minlength=size)
            self.infs += np.bincount(cells[np.isinf(values)], minlength=size)
            values, cells = values[finite], cells[finite]
        values = values / self.unit
        self.sums += np.bincount(cells, values, size)
        self.counts += np.bincount(cells, minlength=size)
        self.histogram += np.histogram(values, len(self.histogram), (self.edges[0], self.edges[-1]))[0]


def _draw_histogram(axes: Any, tally: _Tally) -> None:
    counts = tally.histogram
    axes.stairs(counts, tally.edges, fill=True, color="#3b6fb6")
    if counts.any() and counts.max() > 200 * counts[counts > 0].min():  # or outliers would be invisible
        axes.set_yscale("log")
        axes.set_ylim(bottom=0.5)
    axes.set(xlabel="value" if tally.unit == 1 else f"value / {show(tally.unit)}", ylabel="elements")
    axes.spines[["top", "right"]].set_visible(False)


def _draw_heat_map(figure: Any, axes: Any, tally: _Tally, rank: int) -> None:
    means = np.ma.masked_where(tally.counts == 0, tally.sums / np.maximum(tally.counts, 1)).reshape(tally.grid)
    (height, width), (rows, columns) = tally.block, tally.grid
    placing = {"extent": (-0.5, columns * width - 0.5, rows * height - 0.5, -0.5), "aspect": "auto"}
    colours: dict[str, Any] = {"cmap": "viridis"}
    if means.count() and means.min() < 0 < means.max():
        colours = {"cmap": "RdBu_r", "vmin": -abs(means).max(), "vmax": abs(means).max()}
    image = axes.imshow(means, interpolation="nearest", **placing, **colours)
    if means.count():
        figure.colorbar(image, label="value" if tally.block == (1, 1) else f"mean of {height}×{width} elements")
    for name, counts, colour in (("infinity", tally.infs, _INF_COLOUR), ("NaN", tally.nans, _NAN_COLOUR)):
        y, x = np.nonzero(counts.reshape(tally.grid))
        if y.size:
            cmap = require("matplotlib.colors", "plot").ListedColormap([colour])
            axes.imshow(np.ma.masked_equal(counts, 0).reshape(tally.grid), cmap, interpolation="nearest", **placing)
            # A few cells are easy to miss, so they are ringed.
            ringed = slice(None) if y.size <= 32 else slice(0)
            centres = (x[ringed] + 0.5) * width - 0.5, (y[ringed] + 0.5) * height - 0.5
            axes.scatter(*centres, s=110, facecolors="none", edgecolors=colour, linewidths=1.5, label=name)
    if tally.nans.any() or tally.infs.any():
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, borderaxespad=0, fontsize=9)
    axes.set(xlim=(-0.5, tally.columns - 0.5), ylim=(tally.rows - 0.5, -0.5), xlabel="column")
    axes.set_ylabel("row" if rank <= 2 else "row (leading axes joined)")
    axes.locator_params(integer=True, min_n_ticks=1)
