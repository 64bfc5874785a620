"""Prints the rows that check_models.py makes."""

from models import TOLERANCES
from steps import Record
from suite import SUITE

_COLUMNS = ("model", "weights", "exporter", "error, f32", "f16", "launches", "compile, CPU s", "ran on")


def faults(row: Record) -> list[str]:
    return [row["failure"]] if "failure" in row else row["faults"]


def line(row: Record) -> str:
    return f"{row['model']}, {row['exporter']}, {row['precision']}: {'; '.join(faults(row)) or 'ok'}"


def table(rows: list[Record]) -> str:
    """Markdown, with a model's precisions side by side, and then the failures."""
    grouped: dict[tuple[str, ...], dict[str, Record]] = {}
    for row in sorted(rows, key=lambda row: (list(SUITE).index(row["model"]), row["exporter"])):
        key = SUITE[row["model"]].title, row["weights"], row["exporter"], _place(row)
        grouped.setdefault(key, {})[row["precision"]] = row
    cells = [_COLUMNS]
    for (*names, place), by_precision in grouped.items():
        first = next(by_precision[each] for each in TOLERANCES if each in by_precision)
        errors = [_error(by_precision.get(each, {})) for each in TOLERANCES]
        seconds = f"{first['compile_cpu_s']:.0f}" if "compile_cpu_s" in first else ""
        cells.append((*names, *errors, str(first.get("launches", "")), seconds, place))
    lines = [f"| {' | '.join(each)} |" for each in cells]
    lines.insert(1, "|---" * len(_COLUMNS) + "|")
    return "\n".join(lines + [f"FAILED {line(row)}" for row in rows if faults(row)])


def _place(row: Record) -> str:
    if not row["device"]:
        return f"compiled for {row['target']}"
    return f"{row['target']}, simulated" if row["device"].startswith("sim") else row["target"]


def _error(row: Record) -> str:
    if row and faults(row):
        return "failed"
    if "spread" in row:
        return f"{row['stage_error']:.1e}; whole {row['error']:.1e}, spread {row['spread']:.1e}"
    return f"{row['error']:.1e}" if "error" in row else ""
