"""Prints the rows that check_models.py makes."""

from models import TOLERANCES
from steps import Record
from suite import SUITE

_COLUMNS = ("model", "weights", "exporter", "error, f32", "f16", "launches", "compile, CPU s", "ran on")


def faults(row: Record) -> list[str]:
    return [row["failure"]] if "failure" in row else row["faults"]


def line(row: Record) -> str:
    case = ", ".join(row[key] for key in ("model", "exporter", "target", "precision"))
    return f"{case}: {'; '.join(faults(row)) or 'ok'}"


def table(rows: list[Record]) -> str:
    """Markdown, and then the failures. A model's exporters share a line, which has the worse figures."""
    grouped: dict[tuple[str, ...], list[Record]] = {}
    for row in sorted(rows, key=lambda row: list(SUITE).index(row["model"])):
        grouped.setdefault((SUITE[row["model"]].title, row["weights"], _place(row)), []).append(row)
    cells = [_COLUMNS]
    for (title, weights, place), group in grouped.items():
        exporter, *others = {row["exporter"] for row in group}
        errors = [_error([row for row in group if row["precision"] == each]) for each in TOLERANCES]
        costs = [_largest(group, key, ".0f") for key in ("launches", "compile_cpu_s")]
        cells.append((title, weights, "both" if others else exporter, *errors, *costs, place))
    lines = [f"| {' | '.join(each)} |" for each in cells]
    lines.insert(1, "|---" * len(_COLUMNS) + "|")
    return "\n".join(lines + [f"FAILED {line(row)}" for row in rows if faults(row)])


def _place(row: Record) -> str:
    if not row["device"]:
        return f"compiled for {row['target']}"
    return f"{row['target']}, simulated" if row["device"].startswith("sim") else row["target"]


def _error(rows: list[Record]) -> str:
    if any(map(faults, rows)):
        return "failed"
    whole, stage, spread = (_largest(rows, key, ".1e") for key in ("error", "stage_error", "spread"))
    return f"{stage}; whole {whole}, spread {spread}" if stage else whole


def _largest(rows: list[Record], key: str, style: str) -> str:
    figures = [row[key] for row in rows if key in row]
    return format(max(figures), style) if figures else ""
