"""Draw the time ratios in docs/benchmarks.md, which stays the one source of its figures."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def main():
    page = (DOCS / "benchmarks.md").read_text()
    rows = re.findall(r"^\| ([^|]+) \| ([^|]+) \| ([\d.]+) \|", page.replace("`", ""), re.MULTILINE)[::-1]
    ratios = [float(ratio) for *_, ratio in rows]
    figure = Figure((10, 0.8 + 0.27 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if ratio <= 1 else "tab:orange" for ratio in ratios]
    bars = axes.barh(range(len(rows)), [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [ratio for *_, ratio in rows], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [f"{work} / {baseline}" for work, baseline, _ in rows], fontsize=8)
    axes.set(xscale="log", xlim=(min(ratios) / 2, max(ratios) * 2), xlabel="our time over the baseline's")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.xaxis.set_major_formatter("{x:g}")
    figure.savefig(DOCS / "benchmarks.png", dpi=100)


if __name__ == "__main__":
    main()
