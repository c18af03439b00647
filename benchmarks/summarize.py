"""Turns latency.py's results into the table and the plot of docs/performance.md.

usage: python benchmarks/summarize.py docs/latency.svg RESULTS.json...     (needs matplotlib)
"""

import itertools
import json
import statistics
import sys
from pathlib import Path

import matplotlib.pyplot as plt

PEERS = ["eager-graph", "torch-compile", "other-tensorrt-onnx", "tensorrt-onnx"]
# An H200's measured limits, per millisecond: a large FP16 product, and a large copy.
OPERATIONS, BYTES = 790e9, 4.3e9


def main(plot, *files):
    results = [result for file in files for result in json.loads(Path(file).read_text())]
    speedups, quantized = {}, []
    for key, group in itertools.groupby(results, lambda result: (result["model"], result["batch"])):
        row = {result["runner"]: result for result in group}
        ours = row["kilnrt"]
        row["torch-compile"] = min((r for name, r in row.items() if name.startswith("torch-")), key=lambda r: r["ms"])
        speedups[key] = min(row[peer]["ms"] for peer in PEERS) / ours["ms"]
        limits = {"arithmetic": ours["operations"] / OPERATIONS, "memory": ours["weight_bytes"] / BYTES}
        bound = max(limits, key=limits.get)
        cells = [*key, *(f"{row[runner]['ms']:.3f}" for runner in (*PEERS, "kilnrt")), f"**{speedups[key]:.2f}**"]
        cells += [f"{row[runner]['error']:.4f}" for runner in ("kilnrt", "eager-graph", "tensorrt-onnx")]
        print("|", " | ".join(map(str, cells)), f"| {ours['ms'] / limits[bound]:.1f} ({bound}) |")
        if auto := row.get("kilnrt-auto"):
            gain = ours["ms"] / auto["ms"]
            cells = [*key, auto["report"]["precision"], f"{auto['ms']:.3f}", f"**{speedups[key] * gain:.2f}**"]
            quantized.append([*cells, f"{gain:.2f}", f"{auto['error']:.3f}"])
    for cells in quantized:
        print("|", " | ".join(map(str, cells)), "|")
    for batch in sorted({batch for _, batch in speedups}):
        print(f"Batch {batch}: {statistics.geometric_mean(s for key, s in speedups.items() if key[1] == batch):.2f}")

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7, 4.2), layout="constrained")
    ordered = sorted(speedups, key=lambda key: key[1])
    bars = axes.barh([f"{model}, batch {batch}" for model, batch in ordered], [speedups[key] for key in ordered])
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="kilnrt's speed, as a multiple of the fastest peer's")
    axes.margins(x=0.08)
    axes.invert_yaxis()
    figure.savefig(plot, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
