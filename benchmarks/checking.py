"""Checks one ONNX file of the suite, in a process that has not loaded PyTorch and its own LLVM."""

import contextlib
import os
import re
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import quantized
from models import TOLERANCES, Feeds
from steps import Record
from suite import Entry

import stridewise as sw
from stridewise.sessions import saved
from stridewise.sessions.session import running_of
from stridewise.support import code_object, llvm_modules
from stridewise.targets import chips
from stridewise.targets.target import Target
from stridewise.tools.report.assembly import main_loop
from stridewise.tools.verification import reference_outputs, relative_error

_MATRIX_INTRINSIC = re.compile(rb"llvm\.amdgcn\.(mfma|wmma|fdot2)")
# Under this, the outputs are mostly biases, and would match even if early layers were wrong.
_LEAST_SENSITIVITY = 2 * TOLERANCES["f16"]


class Check:
    """Without a device, it only compiles."""

    def __init__(self, entry: Entry, path: Path, target: str, device: str | None) -> None:
        self._entry, self._path, self._target, self._device = entry, path, target, device
        self._feeds = entry.model.inputs()
        if entry.has_cache and device:
            self._feeds |= _filled_cache(path, self._feeds)
        self._reference = reference_outputs(path, self._feeds) if device else {}
        self._sensitivity = self._response_to_other_inputs() if device and not entry.needs_session else None

    def at(self, precision: str) -> Record:
        started = _cpu_seconds()
        if self._entry.needs_session:
            session = sw.InferenceSession(self._path, target=self._target, device=self._device)
            outputs = dict(zip(self._reference, session.run(list(self._reference), self._feeds)))
            record = {"compile_cpu_s": _cpu_seconds() - started, **self._compare(outputs, precision)}
            if self._target.startswith("gfx"):
                plans = [each.plan for each in saved.bundle_of(running_of(session)).members]
                record["faults"] += [x for plan in plans if plan.launches for x in _spills(plan.code_object)]
            return record
        program = self._compile(self._path, None if precision == "f32" else precision)
        record = {"launches": len(program.launches), "compile_cpu_s": _cpu_seconds() - started, "faults": []}
        compiled = time.perf_counter()
        if self._device:
            outputs = program.run(self._feeds, device=self._device)
            record["run_s"] = time.perf_counter() - compiled
            record |= self._compare(outputs, precision)
        if self._target.startswith("gfx"):
            record["faults"] += _code_faults(program, precision)
        return record

    def _compile(self, model: Any, precision: str | None = None) -> sw.Program:
        shapes = {name: feed.shape for name, feed in self._feeds.items()}
        return sw.compile(model, target=self._target, shapes=shapes, precision=precision)

    def _compare(self, outputs: Feeds, precision: str) -> Record:
        errors = {name: relative_error(outputs[name], want) for name, want in self._reference.items()}
        record: Record = {"error": max(errors.values()), "sensitivity": self._sensitivity}
        if self._entry.quantized:
            spread = quantized.spread(self._path, self._feeds, self._reference)
            stages = quantized.stage_errors(
                self._path, self._feeds, lambda x: self._compile(x).run(self._feeds, device=self._device)
            )
            record |= {"spread": spread, "stage_error": max(stages.values())}
            faults = quantized.faults(record["error"], spread, stages)
        else:
            tolerance = TOLERANCES[precision]
            faults = [f"{x} is off by {e:.1e}" for x, e in errors.items() if not e < tolerance][:3]
        if self._sensitivity is not None and self._sensitivity < _LEAST_SENSITIVITY:
            faults.append("the outputs hardly depend on the inputs")
        faults += [f"{x} is empty or not finite" for x, want in self._reference.items() if _is_useless(want)]
        return record | {"faults": faults}

    def _response_to_other_inputs(self) -> float:
        # Halving keeps an index in range, and rounding up keeps a mask.
        other = {name: -x if x.dtype.kind == "f" else (x + 1) // 2 for name, x in self._feeds.items()}
        outputs = reference_outputs(self._path, other)
        return max(relative_error(outputs[name], want) for name, want in self._reference.items())


def _cpu_seconds() -> float:
    """Of this process and the compiler's workers. Unlike the time of day, it ignores the other jobs."""
    ticks = 0
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            _, parent, *fields = file.read_text().rpartition(")")[2].split()
            ticks += sum(map(int, fields[9:13])) if int(parent) == os.getpid() else 0
    return sum(os.times()[:4]) + ticks / os.sysconf("SC_CLK_TCK")


def _filled_cache(path: Path, feeds: Feeds) -> Feeds:
    """A real prompt's keys and values. Given noise, a trained decoder magnifies every rounding error."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    cache = {name: x for name, x in feeds.items() if name.startswith("past.")}
    slots = feeds["attention_mask"].shape[1]
    prompt = np.random.default_rng(1).integers(300, 30000, feeds["position_ids"].item())
    for position, token in enumerate(prompt):
        step = {
            "input_ids": np.array([[token]]),
            "attention_mask": (np.arange(slots)[None] >= slots - 1 - position).astype(np.int64),
            "position_ids": np.array([[position]]),
        }
        longer = session.run([name.replace("past", "present") for name in cache], step | cache)
        cache = {name: np.ascontiguousarray(x[:, :, 1:]) for name, x in zip(cache, longer)}
    return cache


def _is_useless(reference: np.ndarray) -> bool:
    return not reference.size or not np.isfinite(reference).all()


def _spills(code: bytes) -> list[str]:
    return [
        f"{name} spills or uses scratch memory"
        for name, kernel in code_object.read_metadata(code).kernels.items()
        if kernel.scratch_bytes or kernel.vgpr_spills or kernel.sgpr_spills
    ]


def _code_faults(program: sw.Program, precision: str) -> list[str]:
    faults, target = _spills(program.code_object), chips.find_target(program.target)
    instruction = target.matrix_instructions.get(precision)
    bitcode = code_object.read_bitcode(program.code_object).values()
    if instruction and not (
        any(map(_MATRIX_INTRINSIC.search, bitcode)) or any(_is_mostly_fma_mix(x, target) for x in bitcode)
    ):
        faults.append(f"no kernel uses {instruction.name}")
    return faults


def _is_mostly_fma_mix(bitcode: bytes, target: Target) -> bool:
    """That instruction has no intrinsic, so only the machine code shows it."""
    assembly = target.backend.assembly(llvm_modules.parse(bitcode), target.name)
    if loop := main_loop(assembly):
        return 2 * loop["v_fma_mix_f32"] > loop.total()
    # A short sum is unrolled whole, among the code that finds and stores its results.
    is_a_product = "\nmatmul" in assembly or "_matmul" in assembly
    return is_a_product and assembly.count("v_fma_mix_f32") > len(
        re.findall(r"\bv_(fmac?|mul)_f32", assembly)
    )
