"""ONNX models as programs."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stridewise.errors import Error, needing_compiler
from stridewise.migraphx._modules import LITERAL, listed_op
from stridewise.migraphx._programs import program
from stridewise.migraphx._ranges import Symbols, checked, dynamic_dimension
from stridewise.migraphx._refusals import Refusal, refusing
from stridewise.migraphx._shapes import shape_of

Lens = Mapping[str, Sequence[int]]
Ranges = Mapping[str, Sequence[dynamic_dimension]]


def parse_onnx(
    filename: str | os.PathLike[str],
    default_dim_value: int = 0,
    default_dyn_dim_value: dynamic_dimension | None = None,
    dim_params: Mapping[str, dynamic_dimension] | None = None,
    map_input_dims: Lens | None = None,
    map_dyn_input_dims: Ranges | None = None,
    skip_unknown_operators: bool = False,
    print_program_on_error: bool = False,
    max_loop_iterations: int | None = None,
    limit_max_iterations: int | None = None,
    use_debug_symbols: bool = False,
) -> program:
    """An unknown operator is always refused, by name. Loops are cut short only by a limit that is given."""
    default = _default_size(default_dim_value, default_dyn_dim_value)
    lens = _input_lens(map_input_dims, map_dyn_input_dims)
    return _parse(
        filename, None, lens, dim_params or {}, default, (max_loop_iterations, limit_max_iterations)
    )


def parse_onnx_buffer(
    filename: bytes,
    default_dim_value: int = 0,
    default_dyn_dim_value: dynamic_dimension | None = None,
    map_input_dims: Lens | None = None,
    map_dyn_input_dims: Ranges | None = None,
    skip_unknown_operators: bool = False,
    print_program_on_error: bool = False,
    external_data_path: str = "",
    use_debug_symbols: bool = False,
) -> program:
    """`filename` is MIGraphX's name for the model's bytes."""
    default = _default_size(default_dim_value, default_dyn_dim_value)
    stand_in = Path(external_data_path, "model.onnx").absolute() if external_data_path else None
    return _parse(filename, stand_in, _input_lens(map_input_dims, map_dyn_input_dims), {}, default)


def get_onnx_operators() -> list[str]:
    with refusing(), needing_compiler():
        from stridewise.frontends.onnx import support

    return support.operator_names()


def _default_size(size: int, dimension: dynamic_dimension | None) -> dynamic_dimension:
    other = _fixed(1) if dimension is None else checked(dimension)
    if size and other not in (_fixed(1), _fixed(size)):
        raise Refusal(f"default_dim_value is {size}, but default_dyn_dim_value is {other}; give only one")
    return _fixed(size) if size else other


def _input_lens(lens: Lens | None, ranges: Ranges | None) -> Ranges:
    if twice := (lens or {}).keys() & (ranges or {}).keys():
        raise Refusal(f'input "{min(twice)}" is in both map_input_dims and map_dyn_input_dims; keep one')
    return {**{name: list(map(_fixed, each)) for name, each in (lens or {}).items()}, **(ranges or {})}


def _fixed(size: int) -> dynamic_dimension:
    return dynamic_dimension(size, size)


@refusing()
def _parse(
    source: Any,
    data_beside: Path | None,
    lens: Ranges,
    named: Mapping[str, dynamic_dimension],
    default: dynamic_dimension,
    loop_limits: tuple[int | None, int | None] = (None, None),
) -> program:
    with needing_compiler():
        from stridewise.frontends.dimensions import is_placeholder
        from stridewise.frontends.onnx import importer, inputs, model_file, snapshot
        from stridewise.migraphx._loop_limits import limit_loops
        from stridewise.migraphx._selection import PARSED

    model, path = snapshot.load(source, data_beside)
    declared = {value.name: value.type.tensor_type for value in inputs.run_time_inputs(model.graph)}
    for name in lens.keys() - declared.keys():
        warnings.warn(f'map_input_dims names "{name}", but the inputs are {list(declared)}', stacklevel=4)
    shapes, symbols = {}, Symbols()
    for name, tensor in declared.items():
        if name not in lens and not tensor.HasField("shape"):
            raise Error(f'input "{name}" has no shape in the model; give it one in map_input_dims')
        sizes = [
            named.get(d.dim_param, _fixed(d.dim_value) if d.dim_value > 0 else default)
            for d in tensor.shape.dim
        ]
        is_scalar = tensor.HasField("shape") and not sizes and list(lens.get(name, ())) == [_fixed(1)]
        names = ["" if is_placeholder(d.dim_param) else d.dim_param for d in tensor.shape.dim]
        shapes[name] = [] if is_scalar else symbols.shape(name, list(lens.get(name, sizes)), names)
        # MIGraphX lets a given shape override even the sizes that the model fixes.
        tensor.ClearField("shape")
    limit_loops(model, *loop_limits)
    graph = importer.import_model(snapshot.Model(model, path), shapes=shapes, operators=PARSED)
    result = _as_program(graph, [value.name for value in model.graph.output])
    result._files = model_file.files_of(model, path)
    return result


def _as_program(graph: Any, output_names: Sequence[str]) -> program:
    from stridewise.dialects import module as modules
    from stridewise.dialects.building.tensor import Tensor, value_of
    from stridewise.frontends.graph import module_of, outputs_of

    result = program()
    result._graph, main = graph, result.get_main_module()
    function = modules.main_graph(module_of(graph))
    instructions = {}
    for name, value in zip(modules.input_names(function), function.arguments):
        tensor = Tensor(graph, value)
        instructions[value] = main._parameter(name, shape_of(tensor), tensor)
    for each in modules.body(function):
        name = each.operation.name.replace(".", "::")
        operands = [instructions[operand] for operand in each.operands]
        operator = listed_op(LITERAL if name == "sw::constant" else name)
        instructions[each.result] = main._record(operator, operands, Tensor(graph, each.result))
    returned = [instructions[value_of(outputs_of(graph)[name])] for name in output_names]
    main.add_return(returned)
    if len(set(output_names)) == len(output_names):
        result._output_names[tuple(returned)] = list(output_names)
    return result
