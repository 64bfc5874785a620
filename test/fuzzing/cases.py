"""One numbered case: which file it makes, and what is done with that file."""

import contextlib
import functools
import pickle
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np
import onnx

import stridewise as sw
from fuzzing import mutations, onnx_mutations, seeds
from stridewise.cli import stages
from stridewise.errors import NeedsSession
from stridewise.frontends.onnx import audit, model_file
from stridewise.runtime import file_format, sizing
from stridewise.runtime.plan import Plan
from stridewise.support import code_object
from stridewise.support.sizes import Point

TARGET = "gfx942"
# Of every 20 cases.
KINDS = ["onnx"] * 10 + ["onnx bytes"] * 2 + ["onnx text"] + ["mlir"] * 3 + ["swx"] * 3 + ["swx bytes"]
# One in this many goes on to code generation, or is run.
SAMPLED = 101
_LARGEST_RUN_BYTES = 1 << 20


class Case(NamedTuple):
    suffix: str
    content: bytes
    # Raises `sw.Error` if the file is refused.
    use: Callable[[Path], None]


class Cases:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._compilable, others = seeds.onnx_models()
        self._models = self._compilable + others
        self._programs = seeds.saved_programs()
        # The last model names a file of weights, so it needs a path.
        self._fixed, self._ranged = self._compilable[:-1], seeds.ranged_graphs()
        graphs = self._fixed + self._ranged
        self._mlir_text = functools.cache(lambda n, fused: seeds.mlir_text(graphs[n], fused))

    def make(self, number: int) -> Case:
        """It depends only on the seed and the number."""
        random, kind = Random(f"{self._seed}/{number}"), KINDS[number % len(KINDS)]
        is_sampled = number % SAMPLED == 0
        if kind == "swx bytes":
            return Case(".swx", mutations.of_bytes(random.choice(self._programs), random), _load)
        if kind == "swx":
            content, has_its_code = mutations.of_program(random.choice(self._programs), random)
            # Running a file trusts its kernels, so only those that were compiled are run.
            return Case(".swx", content, functools.partial(_load, run=has_its_code))
        if kind == "mlir":
            return Case(".mlir", self._mlir(random), functools.partial(_compile, fully=is_sampled))
        use = functools.partial(_use_onnx, fully=is_sampled, precision=random.choice((None, None, "f16")))
        model, other = random.choices(self._models, k=2)
        if kind == "onnx bytes":
            return Case(".onnx", mutations.of_bytes(model.SerializeToString(), random), use)
        if kind == "onnx text":
            suffix = random.choice((".onnxtxt", ".textproto", ".json"))
            return Case(suffix, _changed_text(_as_text(model, suffix), _as_text(other, suffix), random), use)
        return Case(".onnx", onnx_mutations.of_model(model, random, other).SerializeToString(), use)

    def _mlir(self, random: Random) -> bytes:
        first, count = (
            (len(self._fixed), len(self._ranged)) if random.random() < 0.3 else (0, len(self._fixed))
        )
        numbers = random.choices(range(first, first + count), k=2)
        text, other = (self._mlir_text(n, (n + self._seed) % 2 == 0) for n in numbers)
        if random.random() < 0.25:
            return mutations.of_attributes(text, random).encode()
        return _changed_text(text, other, random)


def _as_text(model: onnx.ModelProto, suffix: str) -> str:
    registry = onnx.serialization.registry
    return registry.get(registry.get_format_from_file_extension(suffix)).serialize_proto(model).decode()


def _changed_text(text: str, other: str, random: Random) -> bytes:
    if random.random() < 0.2:
        return mutations.of_bytes(text.encode(), random)
    return mutations.of_text(text, random, other).encode()


@contextlib.contextmanager
def refusal_allowed() -> Iterator[None]:
    """A `sw.Error` is the right answer to a bad file, unless it only reports that something gave way."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except sw.Error as error:
        cause = error
        while cause := cause.__context__:
            if isinstance(cause, MemoryError):
                raise MemoryError(str(error)) from cause
        if "the compiler of kernel" in str(error):
            raise RuntimeError(str(error)) from None


def _compile(path: Path, fully: bool, precision: str | None = None) -> None:
    if fully:
        sw.compile(path, target=TARGET, precision=precision)
    else:
        stages.module_at("fused", path, target=TARGET, precision=precision)


def _use_onnx(path: Path, fully: bool, precision: str | None) -> None:
    with refusal_allowed():
        list(audit.audit(model_file.load(path)[0]))
    with refusal_allowed():
        session = sw.InferenceSession(path, target=TARGET, device="sim")
        repr((session.get_inputs(), session.get_outputs(), session.get_modelmeta()))
        # A loop that is asked for 2⁶² steps is right to take them.
        if fully and b"Loop" not in path.read_bytes():
            _run(session)
    _compile(path, fully, precision)


def _run(session: sw.InferenceSession) -> None:
    shapes = {
        each.name: [n if isinstance(n, int) else 1 for n in each.shape] for each in session.get_inputs()
    }
    if all(np.prod(np.maximum(shape, 1), dtype=float) <= _LARGEST_RUN_BYTES for shape in shapes.values()):
        session.run(None, {name: np.ones(shape, np.int8) for name, shape in shapes.items()})


def _load(path: Path, run: bool = False) -> None:
    try:
        program = sw.load(path)
    except NeedsSession:
        session = sw.InferenceSession(path, device="sim:check")
        repr((session.get_inputs(), session.get_outputs(), session.get_modelmeta()))
        if run and all(_is_small(member.plan) for member in file_format.read(path).members):
            _run(session)
        return
    str(program), repr(program), pickle.dumps(program)
    for plan in program._plans:
        if plan.target.startswith("gfx"):
            code_object.read_metadata(plan.code_object)
    simulated = next((plan for plan in program._plans if plan.target.startswith("gfx")), plan)
    for size in ("usual", "least", "greatest") if plan.dims else ():
        with refusal_allowed():
            point = Point({dim.name: getattr(dim, size) for dim in simulated.dims})
            _run_if_small(program, sizing.at(simulated, point), run)
    if not plan.dims:
        _run_if_small(program, simulated, run)


def _run_if_small(program: sw.Program, plan: Plan, run: bool) -> None:
    if run and _is_small(plan):
        feeds = {name: np.zeros(spec.shape, spec.dtype) for name, spec in plan.inputs.items()}
        program.run(feeds, device="sim:check")


def _is_small(plan: Plan) -> bool:
    plan = sizing.at_usual_sizes(plan)
    specs = *plan.inputs.values(), *(output.spec for output in plan.outputs.values())
    sizes = [plan.arena_bytes, *plan.result_bytes, *(np.prod(spec.shape, dtype=float) for spec in specs)]
    sizes += [np.prod(launch.grid, dtype=float) * 4096 for launch in plan.launches]
    return max(sizes) <= _LARGEST_RUN_BYTES
