"""The command that lists ONNX operators."""

import argparse
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from stridewise.cli import console

if TYPE_CHECKING:
    from stridewise.frontends.onnx.audit import Finding

_EXAMPLES = 2


def ops(arguments: argparse.Namespace) -> int:
    """List all that an ONNX model needs and the compiler lacks, or else the operators that it has."""
    from stridewise.frontends.onnx import audit, model_file, support

    if arguments.model is None:
        families = support.families() | {"inlined from ONNX's definitions": audit.inlined_operator_names()}
        rows = (f"{family}: {', '.join(names)}" for family, names in families.items())
        console.show("\n".join(textwrap.fill(row, 100, subsequent_indent="  ") for row in rows))
        return console.SUCCESS

    findings = list(audit.audit(model_file.load(arguments.model)[0]))
    lacking = [finding for finding in findings if not finding.runs_in_session]
    sections = [_table("lacking", lacking) if lacking else "nothing is lacking"]
    if in_session := [finding for finding in findings if finding.runs_in_session]:
        sections.append(_table("needs sw.InferenceSession", in_session))
    console.show("\n\n".join(sections))
    return console.FAILURE if lacking else console.SUCCESS


def _table(title: str, findings: Iterable["Finding"]) -> str:
    places: dict[tuple[str, str], list[str]] = {}
    for finding in findings:
        places.setdefault((finding.subject, finding.reason), []).append(finding.place)
    rows: list[Sequence[object]] = [(title, "uses", "why", "for example")]
    for (subject, reason), found in sorted(places.items()):
        rows.append((subject, len(found), reason, ", ".join(found[:_EXAMPLES])))
    return console.table(rows)
