"""Drawing an experiment's curves."""

from pathlib import Path

from matplotlib.figure import Figure


def draw(curves: dict[str, dict[int, float]], label: str, name: str) -> None:
    """Writes `build/NAME.png`, with a line for each curve of values by step."""
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for title, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), label=title, linewidth=1.2)
    axes.set(xlabel="Step", ylabel=label)
    axes.grid(alpha=0.3)
    axes.legend()
    (path := Path("build", f"{name}.png")).parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=150)
    print(path)
