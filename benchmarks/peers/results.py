"""Turn timings into each engine's best median in each cell, and show those."""

from collections import defaultdict
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from benchmarks.peers.engines import OURS, Entrant, Job, Seconds
from inf2serve.tools.bench.charts import literal
from inf2serve.tools.report import Result, table

COLORS = {OURS: "tab:orange", "llama.cpp": "tab:gray", "OpenVINO GenAI": "tab:blue"}
Rates = dict[Entrant, dict[str, list[float]]]
"""Tokens per second, by entrant, cell and round."""


PREFILL = "Prefill"


def decode(batch: int) -> str:
    return f"Decode, batch {batch}"


def cells(job: Job, timings: list[Seconds]) -> dict[str, float]:
    """Prefill is taken at whichever batch size suits the engine best."""
    if not timings:
        return {}
    prefill = max(each.batch * job.prompt / each.prefill for each in timings)
    return {PREFILL: prefill} | {
        decode(each.batch): each.batch * (job.new - 1) / each.decode for each in timings
    }


def best(rates: Rates) -> list[Result]:
    """For each kind of weights, cell and engine: the setting with the highest median."""
    candidates = defaultdict(list)
    for entrant, by_cell in rates.items():
        for cell, runs in by_cell.items():
            candidates[entrant.weights, cell, entrant.engine].append(
                {"weights": entrant.weights, "cell": cell, "engine": entrant.engine}
                | {"setting": entrant.setting, "tokens_per_s": median(runs), "runs": runs}
            )
    return [max(each, key=lambda result: result["tokens_per_s"]) for each in candidates.values()]


def _order(result: Result) -> tuple:
    return result["weights"], len(result["cell"]), result["cell"], result["engine"] != OURS


def _grid(results: list[Result]) -> dict[tuple[str, str], dict[str, float]]:
    grid = defaultdict(dict)
    for result in sorted(results, key=_order):
        grid[result["weights"], result["cell"]][result["engine"]] = result["tokens_per_s"]
    return grid


def _ratio(by_engine: dict[str, float]) -> float | None:
    peers = [rate for engine, rate in by_engine.items() if engine != OURS]
    return by_engine[OURS] / max(peers) if peers else None


def markdown(results: list[Result]) -> str:
    engines = list(dict.fromkeys(result["engine"] for result in results))
    rows = [
        [*key, *(round(rates[name]) if name in rates else None for name in engines), _ratio(rates)]
        for key, rates in _grid(results).items()
    ]
    return table(["Weights", "Tokens per second", *engines, "Ratio to the best peer"], rows)


def draw(results: list[Result], title: str, path: Path) -> None:
    """A panel for each cell, since their scales differ tenfold."""
    grid = _grid(results)
    names = list(dict.fromkeys(cell for _, cell in grid))
    figure = Figure(figsize=(3 + 2.2 * len(names), 2.8), layout="constrained")
    panels = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    for axes, name in zip(panels, names, strict=True):
        for (weights, cell), rates in grid.items():
            if cell == name:
                labels = [f"{engine}, {weights}" for engine in rates]
                bars = axes.barh(labels, rates.values(), color=[COLORS[each] for each in rates])
                axes.bar_label(bars, fmt="{:,.0f}", padding=2, fontsize=8)
        axes.set(title=name, xticks=[], xlim=(0, 1.3 * axes.dataLim.xmax))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel(literal(title), fontsize=8, color="dimgray")
    figure.savefig(path, dpi=110)
