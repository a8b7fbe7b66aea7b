"""Draw speed-ups, given as JSON `{series: {model: ratio}}` on standard input, into an SVG file."""

import json
import sys

import matplotlib.pyplot as plt

series = json.load(sys.stdin)
models = list(next(iter(series.values())))
plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "graphkiln"})
figure, axes = plt.subplots(figsize=(8, 5), layout="constrained")
for index, (label, ratios) in enumerate(series.items()):
    shown = [model for model in models if model in ratios]
    rows = [models.index(model) + (index - (len(series) - 1) / 2) * 0.27 for model in shown]
    colour = ("#c2410c", "#64748b", "#cbd5e1")[index]
    axes.barh(rows, [ratios[model] - 1 for model in shown], 0.25, 1, label=label, color=colour)
axes.set_yticks(range(len(models)), models)
axes.set_xlabel("Speed-up over InferenceSession(original), one thread")
axes.axvline(1, color="black", linewidth=0.8)
axes.invert_yaxis()
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False, loc="lower left")
figure.savefig(sys.argv[1], metadata=dict.fromkeys(["Creator", "Date"]))
