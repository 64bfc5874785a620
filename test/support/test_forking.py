"""A child that is forked while another thread is at work in the package can use all of it."""

import subprocess
import sys

import pytest

PRELUDE = """
import os, signal, sys, threading, time
from importlib.machinery import ModuleSpec
import stridewise as sw
from concurrent.futures import ThreadPoolExecutor
import numpy as np, onnx.parser

signal.alarm(100)
MODEL = onnx.parser.parse_model(
    '<ir_version: 10, opset_import: ["": 21]> g (float[N] x) => (float[N] y) { y = Neg(x) }'
)
reached, forked, exited = (threading.Event() for _ in range(3))


def check(session):
    assert session.run(None, {"x": np.ones(3, np.float32)})[0].tolist() == [-1] * 3


def pause(until_forked=True):
    if not reached.is_set():
        reached.set()
        forked.wait(None if until_forked else 0.3)


def pause_in(owner, name, until_forked=True):
    function = getattr(owner, name)
    setattr(owner, name, lambda *args, **keywords: pause(until_forked) or function(*args, **keywords))


def fork_during(work, in_child=None):
    done = []
    thread = threading.Thread(target=lambda: done.append(work()))
    thread.start()
    reached.wait()
    if not (child := os.fork()):
        signal.alarm(60)
        (in_child or work)()
        # The forking thread must not have locked the others out.
        with ThreadPoolExecutor() as threads:
            threads.submit(in_child or work).result()
        sys.exit()
    forked.set()
    status = os.waitpid(child, 0)[1]
    exited.set()
    thread.join()
    assert (status, len(done)) == (0, 1)
"""

CASES = {
    "compiling in a session": """
from stridewise.sessions.compiling import compiler
session = sw.InferenceSession(MODEL, device="sim")
pause_in(compiler, "run_passes")
fork_during(lambda: check(session))
""",
    "loading and running programs": """
from stridewise.runtime import simulated
from stridewise.simulator import build, simulator
program, feeds = sw.compile(MODEL, dims={"N": 3}, target="gfx942"), {"x": np.ones(3, np.float32)}
def run(): assert program.run(feeds, device="sim")["y"].tolist() == [-1] * 3
def bound_run(): assert bound.run()["y"].tolist() == [-1] * 3
for owner, name in [(simulated.SimulatedDevice, "load"), (build, "build_library"), (simulator, "_call")]:
    program = sw.Program(program._plan)
    pause_in(owner, name)
    fork_during(run)
    bound = program.bind(feeds, device="sim")
    reached.clear(), forked.clear()
fork_during(bound_run)
""",
    "unloading simulated kernels": """
import gc
from stridewise.simulator import simulator
images = []
simulator._load = lambda image, load=simulator._load: images.append(image) or load(image)
check(sw.InferenceSession(MODEL, device="sim"))
def unload():
    libraries = [simulator._load(images[0]) for _ in range(100)]
    reached.set()
    del libraries
    gc.collect()
gc.freeze()
for _ in range(10):
    reached.clear()
    fork_during(unload, lambda: simulator._load(images[0]) and os._exit(0))
""",
    "reading run options": """
import onnxruntime
from stridewise.sessions.ort import adapters
session, feeds = sw.InferenceSession(MODEL, device="sim"), {"x": np.ones(3, np.float32)}
pause_in(adapters, "Adapters")
def run(): return session.run(None, feeds, onnxruntime.RunOptions())
# ONNX Runtime's own exit handlers may hang in a child.
fork_during(run, lambda: run() and os._exit(0))
""",
    "importing": """
import logging
from stridewise import api
class Slow:
    def create_module(self, spec): pass
    def exec_module(self, module): pause(until_forked=False), logging.getLogger("slow")
    def find_spec(self, name, *rest): return ModuleSpec(name, self) if name == "slow" else None
sys.meta_path.insert(0, Slow())
api.run_passes = lambda *arguments, run=api.run_passes: __import__("slow") and run(*arguments)
fork_during(lambda: sw.compile(MODEL, dims={"N": 3}, target="gfx942"))
""",
    "inside LLVM": """
import llvmlite.binding as llvm
from stridewise.support import llvm_modules
llvm.ffi.register_lock_callback(lambda: pause(until_forked=False), lambda: None)
fork_during(lambda: llvm_modules.parse(""))
""",
    "running zig": """
from stridewise.support import zig
def run(*arguments, run=zig.run):
    reached.set()
    exited.wait(1)
    run(*arguments)
zig.run = run
fork_during(lambda: zig.build(["cc", "-E"], [b"int x;"], ".c"), lambda: None)
""",
    "opening a driver": """
from stridewise.runtime import devices
pause_in(devices, "_driver", until_forked=False)
fork_during(lambda: devices.detect_target())
""",
    "folding a product": """
g = sw.Graph()
product = g.constant(np.eye(300) * 2) @ g.constant(np.eye(300) * 3)
def fold(times):
    for _ in range(times):
        assert product.constant[0, 0] == 6
        reached.set()
for _ in range(5):
    reached.clear()
    fork_during(lambda: fold(4), lambda: fold(1))
""",
}


@pytest.mark.parametrize("case", CASES)
def test_a_child_works_if_it_is_forked_while_another_thread_is(case):
    done = subprocess.run(
        [sys.executable, "-Wignore", "-c", PRELUDE + CASES[case]], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
