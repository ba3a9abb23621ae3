"""Draw the times that `bench.py --json` measured against a peer library, as ratios."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

PEERS = {"iree.runtime": "#2a78b5", "ONNX Runtime": "#d9822b", "llama.cpp": "#3b9b5f"}
TICKS = (0.03, 0.1, 0.3, 1, 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="+", type=Path, metavar="ROWS.json")
    parser.add_argument("--output", type=Path, default=Path("docs/images/performance.png"))
    options = parser.parse_args()
    rows = [row for report in options.reports for row in json.loads(report.read_text())]
    rows = [row for row in rows if row["peer_name"] in PEERS and row["unit"] == "s"]
    rows = [row for row in rows if not row["name"].startswith("vulkan")]
    rows.sort(key=lambda row: list(PEERS).index(row["peer_name"]))

    figure = Figure(figsize=(9, 1.2 + 0.24 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for peer, colour in PEERS.items():
        ratios = {at: row["ours"] / row["peer"] for at, row in enumerate(rows) if row["peer_name"] == peer}
        bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colour)
        bars.set_label(peer if ratios else None)
        axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios.values()], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.015, 4), ylim=(len(rows), -1))
    axes.set_xlabel("shortrt's time as a multiple of the peer's (left of the line is faster)")
    axes.set_xticks(TICKS, map(str, TICKS))
    axes.set_yticks(range(len(rows)), [row["name"] for row in rows], fontsize=8)
    axes.legend(title="Against", loc="lower left", fontsize=8)
    figure.savefig(options.output, dpi=110)


if __name__ == "__main__":
    main()
