"""Draw the short table at the top of docs/benchmarks.md, which stays the one source of its figures."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def main():
    summary = (DOCS / "benchmarks.md").read_text().split("\n## ")[0]
    rows = re.findall(r"^\| (.+?) \| (.+?) \| ([\d.]+)x the (speed|time|memory) \|", summary, re.MULTILINE)[::-1]
    gains = [float(ratio) if kind == "speed" else 1 / float(ratio) for _, _, ratio, kind in rows]
    figure = Figure((9, 0.9 + 0.42 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:orange" if kind == "memory" else "tab:blue" for *_, kind in rows]
    bars = axes.barh(range(len(rows)), [gain - 1 for gain in gains], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio}x the {kind}" for *_, ratio, kind in rows], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [f"{case}\nagainst {baseline}" for case, baseline, *_ in rows], fontsize=8)
    axes.set(xscale="log", xlim=(min(gains) / 3.5, max(gains) * 3.5), xlabel="gain over the baseline (right is better)")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.xaxis.set_major_formatter("{x:g}")
    figure.savefig(DOCS / "benchmarks.png", dpi=100)


if __name__ == "__main__":
    main()
