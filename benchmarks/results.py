"""The rows that latency.py writes: as tables, against earlier rows, and as a chart."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from steps import Record

OURS, TUNED = "stridewise", "tuned"
PEERS = EAGER, GRAPH, COMPILED, COPY = "eager", "graph", "Inductor", "copy"
# Ours through `torch.compile`.
BACKENDS = FROZEN, UNFROZEN = "freeze", "default"
# Two runs of the same code differ by less than this share.
NOISE = 0.05

# One case's rows, by runner.
Runners = dict[str, Record]


def by_case(rows: Iterable[Record]) -> dict[str, Runners]:
    cases: dict[str, Runners] = {}
    for row in rows:
        cases.setdefault(row["case"], {})[row["runner"]] = row
    return cases


def valid_ms(runners: Runners, runner: str) -> float | None:
    """The time of a wrong result counts for nothing."""
    row = runners.get(runner, {})
    return None if "failure" in row else row.get("ms")


def speedup(runners: Runners, runner: str) -> float | None:
    """The best peer's time over this runner's."""
    peers, own = [ms for peer in PEERS if (ms := valid_ms(runners, peer))], valid_ms(runners, runner)
    return min(peers) / own if peers and own else None


def summary(rows: Sequence[Record]) -> str:
    cases = by_case(rows)
    machines = {f"{row['gpu']}, PyTorch {row['pytorch']}, {row['precision']}" for row in rows if "gpu" in row}
    lines = [*sorted(machines), "Times are in ms, and a ratio is the best peer's time over ours."]
    lines += table([{"case": name} | _cells(runners) for name, runners in cases.items()])
    lines += table(
        [_backend_cells(name, runners) for name, runners in cases.items() if runners.keys() & BACKENDS]
    )
    for runner in (OURS, TUNED):
        for group in dict.fromkeys(row["group"] for row in rows):
            members = dict.fromkeys(row["case"] for row in rows if row["group"] == group)
            if ratios := {name: ratio for name in members if (ratio := speedup(cases[name], runner))}:
                mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
                figures = f"geometric mean {mean:.2f} over {len(ratios)} of {len(members)} cases"
                lines.append(f"{runner}, {group}: {figures}, worst {ratios[worst]:.2f} ({worst})")
    lines += [f"FAILED {row['case']}, {row['runner']}: {row['failure']}" for row in rows if "failure" in row]
    return "\n".join(lines)


def _backend_cells(name: str, runners: Runners) -> dict[str, str]:
    gpu = {f"GPU: {each}": runners.get(each, {}).get("gpu_ms") for each in (OURS, *BACKENDS)}
    calls = {f"call: {each}": valid_ms(runners, each) for each in (*BACKENDS, COMPILED)}
    return {"case": name} | {heading: text(ms, ".3f") for heading, ms in (gpu | calls).items()}


def _cells(runners: Runners) -> dict[str, str]:
    def figure(runner: str, key: str, form: str = ".3f", unit: float = 1) -> str:
        value = runners.get(runner, {}).get(key)
        return text(None if value is None else value / unit, form)

    return {
        "ours": figure(OURS, "ms"),
        "plain": figure(OURS, "plain_ms"),
        **{peer: figure(peer, "ms") for peer in PEERS},
        "ratio": text(speedup(runners, OURS), ".2f"),
        "tuned": figure(TUNED, "ms"),
        "tuned ratio": text(speedup(runners, TUNED), ".2f"),
        "host µs": figure(OURS, "host_us", ".0f"),
        "launches": figure(OURS, "launches", ".0f"),
        "MB": figure(OURS, "device_bytes", ".0f", 1e6),
        "peer MB": figure(COMPILED, "device_bytes", ".0f", 1e6),
        "error": figure(OURS, "error", ".1e"),
        "repeats": {True: "yes", False: "NO", None: "-"}[runners.get(OURS, {}).get("repeatable")],
    }


def profiles(rows: Iterable[Record]) -> Iterable[str]:
    for row in (row for row in rows if "kernels" in row):
        total = sum(kernel["count"] * kernel["us"] for kernel in row["kernels"])
        cells = [
            {
                "kernel": kernel["kernel"],
                "count": str(kernel["count"]),
                "mean µs": f"{kernel['us']:.1f}",
                "share": f"{kernel['count'] * kernel['us'] / total:.0%}",
                "grid": str(kernel["grid"]),
            }
            for kernel in row["kernels"]
        ]
        yield "\n".join([f"{row['case']}, {row['runner']}: {total:.0f} µs in kernels", *table(cells), ""])


def compare(old_rows: Iterable[Record], new_rows: Iterable[Record]) -> tuple[str, bool]:
    """A table of our times, and whether any case got slower or stopped working."""
    old, new = by_case(old_rows), by_case(new_rows)
    cells, regressed = [], False
    for name in (name for name in new if name in old):
        for runner in (runner for runner in (OURS, TUNED) if runner in old[name] and runner in new[name]):
            before, after = valid_ms(old[name], runner), valid_ms(new[name], runner)
            change = after / before - 1 if before and after else None
            worse = bool(before) and (change is None or change > NOISE)
            regressed |= worse
            cells.append(
                {
                    "case": name if runner == OURS else f"{name}, {runner}",
                    "old ms": text(before, ".3f"),
                    "new ms": text(after, ".3f"),
                    "change": text(change, "+.1%"),
                    "old ratio": text(speedup(old[name], runner), ".2f"),
                    "new ratio": text(speedup(new[name], runner), ".2f"),
                    "verdict": "REGRESSION" if worse else "faster" if change and change < -NOISE else "-",
                }
            )
    settings = [
        {(row["gpu"], row["precision"]) for case in cases.values() for row in case.values() if "gpu" in row}
        for cases in (old, new)
    ]
    caveats = ["The files differ in their GPU or precision."] * (settings[0] != settings[1])
    return "\n".join(caveats + (table(cells) or ["The files have no case in common."])), regressed


def draw_chart(rows: Sequence[Record], path: Path) -> None:
    """Each model's latency, ours beside PyTorch's. Every model has its own scale."""
    from matplotlib.figure import Figure

    styles = {
        OURS: ("Stridewise", "#c8372d"),
        TUNED: ("Stridewise, tuned", "#e8938c"),
        COMPILED: ("Inductor with freezing", "#4a5568"),
        GRAPH: ("PyTorch in a CUDA graph", "#a0aec0"),
    }
    timed = [row for row in rows if row["is_model"] and "ms" in row and "failure" not in row]
    cases = by_case(row for row in timed if row["runner"] in styles)
    if not cases:
        raise ValueError("no model was timed, so there is nothing to draw")
    figure = Figure(figsize=(8, 0.9 + 0.62 * len(cases)), layout="constrained")
    legend = {}
    for axes, runners in zip(figure.subplots(len(cases), squeeze=False)[:, 0], cases.values()):
        shown = [runner for runner in styles if runner in runners]
        for place, runner in enumerate(shown):
            label, colour = styles[runner]
            legend[label] = axes.barh(-place, runners[runner]["ms"], color=colour)
            axes.bar_label(legend[label], fmt="%.2f", padding=3, fontsize=8)
        axes.set_ylabel(runners[shown[0]]["title"], rotation=0, ha="right", va="center")
        axes.set(xticks=[], yticks=[], xmargin=0.1, frame_on=False)
    figure.suptitle(f"Latency in ms: {timed[0]['gpu']}, {timed[0]['precision']}")
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False)
    figure.savefig(path)


def text(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def table(rows: Sequence[dict[str, str]]) -> list[str]:
    """Leaves out the columns that hold nothing."""
    headings = [key for key in (rows[0] if rows else ()) if any(row[key] != "-" for row in rows)]
    columns = [[heading, *(row[heading] for row in rows)] for heading in headings]
    aligned = [
        [(cell.rjust if n else cell.ljust)(max(map(len, column))) for cell in column]
        for n, column in enumerate(columns)
    ]
    return ["  ".join(line) for line in zip(*aligned)]
