"""Every command's --help has examples, and they run as written."""

import io
import os
import re
import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest

from helpers import decoders
from helpers.onnx_models import parse_model
from stridewise.cli import main, manual, opt

PROGRAMS = {"stridewise": main.main, "stridewise-opt": opt.main}
MODEL = "(float[batch_size, 3, 224, 224] x) => (float[batch_size, 3, 224, 224] y) { y = Relu(x) }"


def output_of(command, capsys, monkeypatch):
    text = ""
    for stage in command.split(" | "):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        program, *words = shlex.split(stage)
        try:
            # `exec` would replace this process.
            monkeypatch.setattr(os, "execve", lambda _, line, env: subprocess.check_call(line, env=env))
            status = PROGRAMS[program](words)
        except SystemExit as exit:
            status = exit.code
        text, errors = capsys.readouterr()
        assert status == 0, f"{command}: {errors}"
    return text


@pytest.mark.filterwarnings("error")
def test_the_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STRIDEWISE_DEVICE", "sim")
    onnx.save(parse_model(MODEL), "model.onnx")
    decoders.write_folder(tmp_path / "decoder")
    (tmp_path / "app.py").write_text("import onnxruntime")
    np.save("x.npy", np.ones((1, 3, 224, 224), "f"))
    for command in ("stridewise", *(f"stridewise {name}" for name in manual.COMMANDS), "stridewise-opt"):
        examples = re.findall(r"^  (stridewise.*)", output_of(f"{command} --help", capsys, monkeypatch), re.M)
        assert any(example.startswith(command) for example in examples), command
        for example in examples:
            output_of(example, capsys, monkeypatch)
