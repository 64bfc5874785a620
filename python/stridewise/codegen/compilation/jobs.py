"""One kernel to compile, and a worker's side of the work. Run as a module, it replays a saved job."""

import functools
import gc
import json
import os
import pickle
import select
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from mlir import ir

from stridewise.codegen.kernel import CompiledKernel, compile_kernel
from stridewise.codegen.variants import Choice
from stridewise.dialects import module as modules
from stridewise.errors import Error
from stridewise.targets.chips import find_target

# A worker leaves after this long without a job, so that a service gets its memory back.
IDLE_SECONDS = 120
_COMMENT = "// "


@dataclass(frozen=True)
class Job:
    name: str
    # A module whose first function is the fused one, as text.
    source: str
    target: str
    compute_units: int
    chiplets: int
    stage: str | None
    # The fields of a `Choice`.
    choice: tuple[Any, ...] = ()

    def run(self) -> CompiledKernel:
        module = modules.parse(self.source, _context())
        target = replace(find_target(self.target), compute_units=self.compute_units, chiplets=self.chiplets)
        return compile_kernel(modules.functions(module)[0], target, self.stage, Choice(*self.choice))


@functools.cache
def _context() -> ir.Context:
    """A new one would take a tenth of the time that a kernel does."""
    return modules.new_context()


def serve(reply_pipe: int) -> None:
    """A worker's main loop. It also ends when the parent closes the pipe, or dies."""
    replies = os.fdopen(reply_pipe, "wb")
    # Or each full collection goes through all that was imported.
    gc.freeze()
    while select.select([sys.stdin], [], [], IDLE_SECONDS)[0]:
        try:
            job: Job = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            reply: object = job.run()
        except Error as error:
            reply = Error(getattr(error, "reason", str(error)))
        pickle.dump(reply, replies)
        replies.flush()


def save_reproducer(job: Job) -> str | None:
    """A temporary file with the kernel's IR, which holds no weights. None if it cannot be written."""
    settings = {name: value for name, value in asdict(job).items() if name != "source"}
    heading = [json.dumps(settings), f"To compile this kernel alone: python -m {__name__} THIS_FILE"]
    try:
        with tempfile.NamedTemporaryFile("w", prefix="stridewise-", suffix=".mlir", delete=False) as file:
            file.write("".join(f"{_COMMENT}{line}\n" for line in heading) + job.source)
    except OSError:
        return None
    return file.name


def _replay(path: str) -> None:
    source = Path(path).read_text()
    job = Job(source=source, **json.loads(source.partition("\n")[0].removeprefix(_COMMENT)))
    print(f"{job.name} compiles for {job.target}, to {len(job.run().code):,} bytes")


if __name__ == "__main__":
    _replay(sys.argv[1])
