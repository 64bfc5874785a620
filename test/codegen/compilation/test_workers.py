"""Whatever happens to a worker or its caller, the caller goes on and nothing is left behind."""

import contextlib
import os
import pickle
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import stridewise as sw
from helpers.checks import build, normal
from stridewise.api import pipeline
from stridewise.codegen.compilation import workers
from stridewise.codegen.compilation.jobs import Job
from stridewise.codegen.compilation.library import KernelSource
from stridewise.dialects import module as modules
from stridewise.frontends.reader import read_model
from stridewise.passes.pipeline import run_passes

PREAMBLE = """
import stridewise as sw

def doubled(size):
    g = sw.Graph()
    g.output("y", g.input("x", (size,), "f32") * 2)
    return int(sw.compile(g, target="gfx942").run({"x": [1.0] * size}, device="sim")["y"].sum())
"""


@pytest.fixture(autouse=True)
def _empty_cache_and_no_workers(tmp_path, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    workers.stop_idle_workers()


@pytest.mark.parametrize(
    ("fault", "message"), [(signal.SIGABRT, "stopped with status -6"), (signal.SIGSTOP, "took more than 1 s")]
)
def test_a_worker_that_aborts_or_hangs_is_an_error_with_a_reproducer(monkeypatch, fault, message):
    g, _ = build(lambda g, x: g.softmax(x), normal((4, 8)))
    give, struck = workers._Worker.give, []

    def give_and_strike(worker, job):
        give(worker, job)
        struck.append(worker._process)
        worker._process.send_signal(fault)

    with monkeypatch.context() as patch:
        patch.setattr(workers._Worker, "give", give_and_strike)
        patch.setattr(workers, "MOST_SECONDS", 1 if fault == signal.SIGSTOP else 60)
        with pytest.raises(sw.Error, match=rf'kernel "softmax_\w+" {message}') as raised:
            sw.compile(g, target="gfx1100")
    assert struck[0].returncode is not None
    reproducer = re.search(r'report it with "(.+?)"', str(raised.value))[1]
    command = re.search(r"python (-m \S+)", Path(reproducer).read_text())[1].split()
    replayed = subprocess.run([sys.executable, *command, reproducer], capture_output=True, text=True)
    assert "compiles for gfx1100" in replayed.stdout
    assert len(sw.compile(g, target="gfx1100").launches) == 1


def test_a_start_up_hook_may_print(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text('print("welcome to the cluster", flush=True)')
    monkeypatch.syspath_prepend(tmp_path)
    g, _ = build(lambda g, x: g.softmax(x), normal((4, 8)))
    assert len(sw.compile(g, target="gfx1100").launches) == 1


def children(pid):
    return [int(n) for path in Path(f"/proc/{pid}/task").glob("*/children") for n in path.read_text().split()]


def test_ctrl_c_leaves_no_process_and_no_file(tmp_path):
    g = sw.Graph()
    for size in range(8, 48):
        x = g.input(f"x{size}", (size, size), "f32")
        g.output(f"y{size}", x @ x)
    (tmp_path / "model.mlir").write_text(str(g))
    (tmp_path / "m.swx").write_text("the old program")
    command = [sys.executable, "-m", "stridewise", "compile", "model.mlir", "-o", "m.swx"]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stderr=subprocess.PIPE,
        text=True,
        # A background job would otherwise inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        while not list(tmp_path.glob("cache/kernels/[!.]*")):
            assert process.poll() is None
            time.sleep(0.02)
        busy = children(process.pid)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert busy and not any(Path(f"/proc/{pid}").exists() for pid in busy)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "m.swx", "model.mlir"]
    assert (tmp_path / "m.swx").read_text() == "the old program"
    assert not list(tmp_path.glob("cache/**/*.partial"))


def test_compiling_needs_no_main_guard_and_works_from_any_thread_or_a_fork(tmp_path):
    script = """
import concurrent.futures, os, threading

print(doubled(1), flush=True)
with concurrent.futures.ThreadPoolExecutor(3) as pool:
    print(*pool.map(doubled, [2, 3, 3]), flush=True)
if (child := os.fork()) == 0:
    print(doubled(4), flush=True)
    os._exit(0)
os.waitpid(child, 0)
# This one outlives the main thread.
threading.Thread(target=lambda: (threading.main_thread().join(), print(doubled(5)))).start()
"""
    (tmp_path / "script.py").write_text(PREAMBLE + script)
    finished = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert (finished.returncode, finished.stdout.split()) == (0, list(map(str, [2, 4, 6, 6, 8, 10])))


def test_compiling_works_in_a_notebook():
    managers = pytest.importorskip("jupyter_client.manager", reason="needs ipykernel")
    manager = managers.KernelManager(
        transport="ipc", ip=str(Path(os.environ["STRIDEWISE_CACHE_DIR"]).parent / "k")
    )
    manager.start_kernel()
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(manager.shutdown_kernel, now=True)
        client = manager.blocking_client()
        client.start_channels()
        cleanup.callback(client.stop_channels)
        client.wait_for_ready(120)
        reply = client.execute_interactive(PREAMBLE, user_expressions={"y": "doubled(3)"}, timeout=120)
    assert reply["content"]["user_expressions"]["y"]["data"]["text/plain"] == "6"


def test_a_kernel_of_ordinary_types_compiles_without_ml_dtypes():
    """Importing it would take each worker longer than a dozen kernels do."""
    g, _ = build(lambda g, x: g.cast(g.softmax(g.matmul(x, x)), "f32"), normal((64, 64), "f16"))
    module = read_model(g)
    run_passes(module, pipeline())
    graph = modules.main_graph(module)
    sources = [KernelSource.of(modules.kernels(graph)[call.callee.value]) for call in modules.calls(graph)]
    jobs = [Job(each.name, each.text, chip, 64, 1, None) for each in sources for chip in ("gfx942", "sm_90")]
    code = "import pickle, sys; [job.run() for job in pickle.load(sys.stdin.buffer)]; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(jobs)).split()
    assert b"llvmlite" in imported
    assert b"ml_dtypes" not in imported
