"""The command that runs ONNX's node tests must tell right from wrong."""

import dataclasses

import numpy as np

from support import node_tests


def test_reports_each_outcome(monkeypatch, capsys):
    cases = {case.name: case for case in node_tests.all_cases()}
    relu = cases["test_relu"]
    (x,), (y,) = relu.data_sets[0]
    wrong = {"value": y + 1e-2, "type": y.astype(np.float64), "shape": y[None]}
    altered = [dataclasses.replace(relu, name=name, data_sets=[([x], [z])]) for name, z in wrong.items()]
    broken = dataclasses.replace(relu, name="broken", data_sets=None)
    chosen = [relu, cases["test_string_concat"], broken, *altered]
    monkeypatch.setattr(node_tests, "all_cases", lambda: chosen)
    assert node_tests.main(["--jobs", "1"]) == 1
    assert "6 tests: 1 passed, 1 refused, 0 nearer, 3 wrong, 1 crashed" in capsys.readouterr().out
