"""Compiles a case for latency.py, in a process that has not loaded PyTorch and its own LLVM."""

import time
from pathlib import Path

from cases import CASES, ModelCase
from steps import Record

import stridewise as sw


def compile_case(
    name: str, precision: str, folder: Path, saved: Path, tune: bool, target: str | None = None
) -> Record:
    case = CASES[name]
    source = case.onnx_file(folder) if isinstance(case, ModelCase) else case.graph(precision)
    narrowed = precision if isinstance(case, ModelCase) and precision != "f32" else None
    started = time.perf_counter()
    program = sw.compile(source, target=target, precision=narrowed, tune=tune)
    seconds = time.perf_counter() - started
    program.save(saved)
    plan = program._plan
    return {
        "compile_s": seconds,
        "target": program.target,
        "launches": len(program.launches),
        "device_bytes": plan.arena_bytes + plan.constants.nbytes + sum(plan.result_bytes),
    }
