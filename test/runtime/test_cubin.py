"""The optional section that spares NVIDIA's driver from compiling the PTX."""

import dataclasses
import pickle

import pytest

from hip_double.harness import under_double
from runtime import plans
from runtime.cuda_gpu import TARGET, needs_cuda
from stridewise.runtime import cubin
from stridewise.runtime.devices import detect_target
from stridewise.runtime.program import Program, load

needs_ptxas = pytest.mark.skipif(not any(cubin.assemblers()), reason="ptxas is not installed")


def stand_in(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    return str(folder / name)


def saved_and_loaded(plan, folder):
    Program(plan).save(folder / "m.swx")
    return load(folder / "m.swx")


def test_the_first_assembler_that_works_makes_it(tmp_path, monkeypatch):
    found = [stand_in(tmp_path, "old", "exit 1"), stand_in(tmp_path, "new", 'printf "for $2" > "$5"')]
    monkeypatch.setattr(cubin, "assemblers", lambda: found)
    plan = plans.affine(target="sm_80")
    program = saved_and_loaded(plan, tmp_path)
    assert (program._plan.cubin, program.code_object) == (b"for sm_80", plan.code_object)
    assert pickle.loads(pickle.dumps(program))._plan.cubin == b"for sm_80"
    assert not saved_and_loaded(plans.affine(), tmp_path)._plan.cubin
    found.pop()
    assert not saved_and_loaded(plan, tmp_path)._plan.cubin


@needs_ptxas
def test_ptxas_makes_an_elf_file(tmp_path):
    assert saved_and_loaded(plans.affine(target="sm_90"), tmp_path)._plan.cubin.startswith(b"\x7fELF")


@under_double
def test_the_code_object_is_loaded_if_the_driver_refuses_the_cubin(double):
    unsuited = plans.affine(target="gfx90a").code_object
    plans.check_run(Program(dataclasses.replace(plans.affine(), cubin=unsuited)), device="hip")
    assert double.calls.count("hipModuleLoadData") == 2
    double.reset()


@needs_cuda
@needs_ptxas
def test_a_cubin_runs_without_its_ptx(tmp_path):
    plan = saved_and_loaded(plans.affine(target=detect_target("cuda")), tmp_path)._plan
    plans.check_run(Program(dataclasses.replace(plan, code_object=b"")), device="cuda")


@needs_cuda
def test_cuda_falls_back_to_the_ptx():
    plans.check_run(
        Program(dataclasses.replace(plans.affine(target=TARGET), cubin=b"not a cubin")), device="cuda"
    )
