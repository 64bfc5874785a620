"""The rows that layers.py writes, as text."""

import collections
import statistics
from collections.abc import Sequence

from results import table
from steps import Record

# A ratio under this is slow, and one under the second is a cliff.
SLOW, CLIFF = 0.8, 0.5
_MOST_KERNELS_SHOWN = 5


def ratio(row: Record) -> float | None:
    """The best peer's time over ours. The time of a wrong result counts for nothing."""
    return min(row["peers"].values()) / row["us"] if row.get("peers") and "failure" not in row else None


def worst_first(rows: Sequence[Record]) -> list[Record]:
    return sorted(filter(ratio, rows), key=ratio)


def report(rows: Sequence[Record]) -> str:
    timed = worst_first(rows)
    lines = sorted({f"{row['machine']}, compiled for {row['target']}" for row in timed})
    lines.append("Times are in µs. A ratio is the best peer's time over ours, and a * marks the fixed list.")
    cells = [
        {
            "ratio": f"{ratio(row):.2f}",
            "ours": f"{row['us']:.1f}",
            "peer": f"{min(row['peers'].values()):.1f}",
            "roofline": f"{row['roofline_us']:.1f}",
            "launches": str(len(row["launches"])),
        }
        for row in timed
    ]
    for line, row in zip(table(cells), [None, *timed]):
        lines.append(f"{line}  {'* ' * row['is_fixed']}{row['title']}" if row else f"{line}  layer")
        if row and ratio(row) < SLOW:
            lines += [f"{'':12}{kernel}" for kernel in _kernels(row)]
    drawn = [row for row in rows if not row["is_fixed"]]
    families = dict.fromkeys(row["family"] for row in drawn)
    groups = {name: [row for row in drawn if row["family"] == name] for name in families}
    groups |= {"all drawn": drawn, "fixed list": [row for row in rows if row["is_fixed"]]}
    lines += [
        "",
        *table([{"layers": name} | _figures(each) for name, each in groups.items() if any(map(ratio, each))]),
    ]
    lines += [f"FAILED {row['title']}: {row['failure']}" for row in rows if "failure" in row]
    lines += [f"NO PEER ran {row['title']}" for row in rows if row.get("peers") == {}]
    if late := sum("failure" not in row and "us" not in row for row in rows):
        lines.append(f"{late} of {len(rows)} layers were not reached in time.")
    return "\n".join(lines)


def _kernels(row: Record) -> list[str]:
    """The costliest, if they were profiled."""
    counts = collections.Counter(name for name, *_ in row["launches"])
    shapes = {name: f"{grid} × {threads} threads" for name, grid, threads in row["launches"]}
    times = {each["kernel"]: f"{each['us']:.1f} µs, " for each in row.get("kernels", ())}
    names = list(times or counts)[:_MOST_KERNELS_SHOWN]
    return [
        f"{name}: {times.get(name, '')}{shapes[name]}" + f", {counts[name]} times" * (counts[name] > 1)
        for name in names
    ]


def _figures(rows: Sequence[Record]) -> dict[str, str]:
    """A layer that failed counts as slow."""
    timed, failed = worst_first(rows), sum("failure" in row for row in rows)
    ratios = [ratio(row) for row in timed]
    return {
        "timed": str(len(timed)),
        "failed": str(failed or "-"),
        "geometric mean": f"{statistics.geometric_mean(ratios):.2f}",
        f"at {SLOW} or more": f"{sum(each >= SLOW for each in ratios) / (len(ratios) + failed):.0%}",
        f"under {CLIFF}": str(sum(each < CLIFF for each in ratios)),
        "worst": f"{ratios[0]:.2f}",
        "of roofline": f"{statistics.geometric_mean(row['roofline_us'] / row['us'] for row in timed):.0%}",
    }
