"""`program`: modules until it is compiled, and a `Program` from then on."""

import dataclasses
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import stridewise as sw
from stridewise.migraphx import _running
from stridewise.migraphx._arguments import argument
from stridewise.migraphx._listing import list_plan
from stridewise.migraphx._modules import instruction_ref, module, tensors_in
from stridewise.migraphx._refusals import Refusal, left_out, refusing, unsupported
from stridewise.migraphx._running import COUNT, OUTPUT_PARAMETER, has_output_parameters, results_of
from stridewise.migraphx._shapes import shape, shape_of, spec_of
from stridewise.runtime import arguments, devices
from stridewise.runtime.device import DEFAULT_STREAM
from stridewise.runtime.plan import TensorSpec
from stridewise.runtime.program import executable_of, plan_of
from stridewise.support.strided import dense_strides

if TYPE_CHECKING:
    from stridewise import Graph, Tensor

_SIMULATED_CHIP = "gfx942"


@dataclasses.dataclass(frozen=True)
class target:
    _name: str


def get_target(name: str) -> target:
    """Programs for "ref" and "cpu" run on the simulator."""
    if name not in ("gpu", "ref", "cpu"):
        raise unsupported(f'the target "{name}"', 'use "gpu", "ref" or "cpu"')
    return target(name)


class program:
    def __init__(self) -> None:
        self._modules = {"main": module("main", self._open_graph)}
        self._graph: Graph | None = None
        # Those of a parsed model's outputs.
        self._output_names: dict[tuple[instruction_ref, ...], list[str]] = {}
        # Those that it was parsed from.
        self._files: list[Path] = []
        self._precision: str | None = None
        # The names of the instructions that the precision is for.
        self._narrowed: set[str] = set()
        # The precision of the products, the names of those instructions, and the samples.
        self._quantized: tuple[str, set[str], list[dict[str, np.ndarray]]] | None = None
        self._compiled: sw.Program | None = None
        self._device: str | None = None

    to_py = left_out("program.to_py", "print the program instead")

    def get_main_module(self) -> module:
        return self._modules["main"]

    def create_module(self, name: str) -> module:
        if name in self._modules:
            raise Refusal(f'the program already has a module named "{name}"')
        return self._modules.setdefault(name, module(name, self._open_graph))

    def get_parameter_names(self) -> list[str]:
        return list(self.get_main_module()._parameters)

    def get_parameter_shapes(self) -> dict[str, shape]:
        return {name: each.shape() for name, each in self.get_main_module()._parameters.items()}

    def get_output_shapes(self) -> list[shape]:
        returned = self.get_main_module()._returned()
        return [_as_returned(s) for each in returned for s in each._shapes]

    def is_compiled(self) -> bool:
        return self._compiled is not None

    @refusing()
    def compile(
        self, t: target, offload_copy: bool = True, fast_math: bool = True, exhaustive_tune: bool = False
    ) -> None:
        """`fast_math` changes nothing. A compiled program keeps its kernels."""
        if not isinstance(t, target):
            raise TypeError(f'compile takes a target, such as get_target("gpu"), not {t!r}')
        on_gpu = t._name == "gpu"
        compiled = self._compiled or self._compile(
            None if on_gpu else _SIMULATED_CHIP, exhaustive_tune and on_gpu
        )
        self._device = None if on_gpu else "sim"
        self._adopt(_with_output_parameters(compiled, on_gpu and not offload_copy))

    def run(self, params: Mapping[str, Any]) -> list[argument]:
        return self.run_async(params, DEFAULT_STREAM, "ihipStream_t")

    @refusing()
    def run_async(self, params: Mapping[str, Any], stream: int, stream_name: str) -> list[argument]:
        """Only a program compiled with `offload_copy=False` returns before its work is done."""
        if self._compiled is None:
            raise Refusal('the program is not compiled; call compile(get_target("gpu")) first')
        device = executable_of(self._compiled).device(devices.requested_name(self._device), None)
        return _running.run(self._compiled, params, device, arguments.as_stream(stream or DEFAULT_STREAM))

    def sort(self) -> "program":
        """Instructions are always in an order that they can run in."""
        return self

    def __eq__(self, other: object) -> bool:
        """By their listings. Saving compiles, so a program also equals what it is saved and loaded as."""
        if not isinstance(other, program):
            return False
        if self.is_compiled() == other.is_compiled():
            return repr(self) == repr(other)
        return len({str(each._compiled or each._compile()) for each in (self, other)}) == 1

    def __repr__(self) -> str:
        names = {key: name for each in self._modules.values() for key, name in each._names().items()}
        return "".join(f'module: "{name}"\n{each._text(names)}\n' for name, each in self._modules.items())

    def _open_graph(self) -> "Graph":
        if self._compiled is not None:
            raise Refusal("the program is compiled, so it cannot be changed; do that before compile")
        self._graph = self._graph or sw.Graph()
        return self._graph

    def _compile(self, chip: str | None = None, tune: bool = False) -> sw.Program:
        graph, returned = self._open_graph(), self.get_main_module()._returned()
        tensors: list[Tensor] = [tensor for each in returned for tensor in tensors_in(each._value)]
        if not tensors:
            raise Refusal("the program computes nothing; add instructions to get_main_module()")
        names = self._output_names.get(tuple(returned)) or _numbered(len(tensors))
        # Imported here, since a saved program runs without the compiler.
        from stridewise.frontends.graph import outputs_of

        outputs = outputs_of(graph)
        counts = {name: x for name, x in outputs.items() if name.startswith(COUNT)}
        outputs.clear()
        outputs.update(zip(names, tensors), **counts)
        with warnings.catch_warnings():
            # Some of the kept nodes are folded away.
            warnings.filterwarnings("ignore", "keep_f32")
            precision, _, samples = self._quantized or (self._precision, None, None)
            return sw.compile(
                graph, target=chip, precision=precision, keep_f32=self._kept(), calibration=samples, tune=tune
            )

    def _kept(self) -> set[str]:
        from stridewise.migraphx._narrowing import nodes_outside, products_outside

        if self._quantized:
            return products_outside(self._open_graph(), self._quantized[1])
        if self._precision is None or "all" in self._narrowed:
            return set()
        return nodes_outside(self._open_graph(), self._narrowed)

    def _adopt(self, compiled: sw.Program) -> None:
        main = self.get_main_module()
        returned = main._returned()
        plan = plan_of(compiled)
        list_plan(main, plan, returned if len(returned) == len(results_of(plan)) else [])
        self._compiled, self._modules, self._graph, self._output_names = compiled, {"main": main}, None, {}

    def print(self) -> None:
        print(self)


def quantize_fp16(prog: program, ins_names: Sequence[str] = ("all",)) -> None:
    _narrow(prog, "f16", ins_names)


def quantize_bf16(prog: program, ins_names: Sequence[str] = ("all",)) -> None:
    _narrow(prog, "bf16", ins_names)


def quantize_int8(
    prog: program,
    t: target,
    calibration: Iterable[Mapping[str, Any]] = (),
    ins_names: Collection[str] = ("dot", "convolution"),
) -> None:
    _quantize(prog, "int8", calibration, {ins_names} if isinstance(ins_names, str) else set(ins_names))


def quantize_fp8(prog: program, t: target, calibration: Iterable[Mapping[str, Any]] = ()) -> None:
    _quantize(prog, "fp8", calibration, {"dot", "convolution"})


@refusing()
def _quantize(
    prog: program, precision: str, calibration: Iterable[Mapping[str, Any]], ins_names: set[str]
) -> None:
    # Imported here, since a saved program runs without the compiler.
    from stridewise.passes.calibration.samples import as_samples

    prog._open_graph()
    if others := ins_names - {"dot", "convolution"}:
        raise unsupported(f"{precision} for {sorted(others)}", 'name "dot", "convolution" or both')
    if earlier := prog._quantized[0] if prog._quantized else "bf16" * (prog._precision == "bf16"):
        raise unsupported(f"{precision} in a program that is quantised to {earlier}", "choose one")
    # An argument's memory is the caller's to reuse.
    samples = [{name: np.array(x) for name, x in each.items()} for each in as_samples(calibration)]
    prog._quantized = (precision, ins_names, samples) if ins_names else None


def _narrow(prog: program, precision: str, ins_names: Sequence[str]) -> None:
    prog._open_graph()
    if not ins_names:
        return
    if prog._precision not in (None, precision) or (prog._quantized and precision != "f16"):
        earlier = prog._quantized[0] if prog._quantized else prog._precision
        raise unsupported(f"{precision} in a program that is quantised to {earlier}", "choose one")
    prog._precision = precision
    prog._narrowed.update([ins_names] if isinstance(ins_names, str) else ins_names)


def _with_output_parameters(compiled: sw.Program, wanted: bool) -> sw.Program:
    if has_output_parameters(plan_of(compiled)) == wanted:
        return compiled
    results = list(results_of(plan_of(compiled)))
    # MIGraphX pads the later numbers, so that the names sort.
    parameters = [f"{OUTPUT_PARAMETER}{n if n < 10 else f':{n:05}'}" for n in range(len(results))]
    names = dict(zip(results, parameters if wanted else _numbered(len(results))))
    return sw.Program(
        [
            dataclasses.replace(plan, outputs={names.get(name, name): x for name, x in plan.outputs.items()})
            for plan in executable_of(compiled).plans
        ]
    )


def _numbered(count: int) -> list[str]:
    return [f"output_{number}" for number in range(count)]


def _as_returned(s: shape) -> shape:
    """A view that runs backwards is returned dense."""
    spec = spec_of(s)
    return shape_of(TensorSpec(spec.dtype, spec.shape, dense_strides(spec.shape))) if spec.origin else s
