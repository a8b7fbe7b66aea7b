"""Draw speed-ups, given as JSON `{series: {model: ratio}}` on standard input, into an SVG file."""

import json
import sys

import matplotlib.pyplot as plt

series = json.load(sys.stdin)
models = list(next(iter(series.values())))
plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "graphkiln", "font.size": 9})
figure, axes = plt.subplots(figsize=(9, 2.8), layout="constrained")
for index, (label, ratios) in enumerate(series.items()):
    shown = [model for model in models if model in ratios]
    places = [models.index(model) + (index - (len(series) - 1) / 2) * 0.27 for model in shown]
    colour = ("#c2410c", "#64748b", "#cbd5e1")[index]
    axes.bar(places, [ratios[model] for model in shown], 0.25, label=label, color=colour)
axes.set_xticks(range(len(models)), models, rotation=20, ha="right", rotation_mode="anchor")
axes.set_ylabel("Speed-up, on one thread")
axes.axhline(1, color="black", linewidth=0.8, label="ONNX Runtime's default")
axes.spines[["top", "right"]].set_visible(False)
figure.legend(frameon=False, loc="outside upper center", ncols=len(series) + 1)
figure.savefig(sys.argv[1], metadata=dict.fromkeys(["Creator", "Date"]))
