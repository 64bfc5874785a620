"""ONNX's own node tests: all of each operator's in the interpreter, and one of them in real kernels.

scripts/check-nodes runs every one in real kernels.
"""

import onnx
import pytest

from stridewise import backend
from stridewise.errors import Error
from stridewise.frontends.onnx import schemas
from stridewise.frontends.onnx.support import operator_names
from support import checks
from support.node_tests import all_cases, run_case
from support.onnx_models import NodeTest, interpret, node_tests

SCHEMAS = {schema.name: schema for schema in onnx.defs.get_all_schemas() if not schema.domain}
IMPORTED = {name for name in operator_names() if name in SCHEMAS}
INLINED = {name for name, schema in SCHEMAS.items() if schemas.has_body(schema)}


def operators_of(case) -> list[str]:
    return [node.op_type for node in case.model.graph.node]


def passes(case: NodeTest) -> bool:
    """False for a refusal. A wrong answer, or any other exception, fails the test."""
    try:
        backend._refuse_if_disputed(case.model.graph.node[0])
        case.check(interpret)
    except Error:
        return False
    except AssertionError as error:
        error.add_note(case.name)
        raise
    return True


@pytest.mark.parametrize("op_type", sorted(IMPORTED - {"NonMaxSuppression"}))
def test_answers_are_right_or_refused(op_type):
    cases = [c for c in node_tests() if operators_of(c) == [op_type]]
    if not cases:
        pytest.skip(f"the installed onnx package has no test of {op_type} on tensors alone")
    assert sum(map(passes, cases)) > 0


@pytest.mark.parametrize("op_type", sorted(SCHEMAS))
def test_a_sample_of_every_operator_through_the_backend(op_type):
    """The sample is the smallest test that is not refused. Only an operator that we lack may have none."""
    cases = [case for case in all_cases() if op_type in operators_of(case)]
    if not cases:
        pytest.skip(f"the installed onnx package has no test of {op_type}")
    for case in sorted(cases, key=lambda case: (len(operators_of(case)), len(case.name), case.name)):
        outcome, reason = run_case(case, checks.TARGET, checks.DEVICE)
        if outcome != "refused":
            assert outcome == "passed", f"{case.name}: {reason}"
            return
    assert op_type not in IMPORTED, reason
    assert op_type not in INLINED or "unsupported operator" in reason
