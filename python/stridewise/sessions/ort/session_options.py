"""`onnxruntime.SessionOptions`: the weights and sizes that it overrides, and the entries that are refused."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import GraphProto, TensorProto, ValueInfoProto, helper
from onnxruntime.capi import onnxruntime_pybind11_state as native

from stridewise.errors import Error
from stridewise.frontends.onnx import inputs, model_file, ordering
from stridewise.frontends.onnx.tensors import external_entries
from stridewise.sessions.ort import probes
from stridewise.support import forking

_AS_WRITTEN = "the model is computed as written"
# Each key's default, and why it can have no other value.
_REFUSED_ENTRIES = {
    "ep.context_enable": ("0", "save a program from sw.compile instead"),
    "optimization.enable_cast_chain_elimination": ("0", _AS_WRITTEN),
    "optimization.enable_gelu_approximation": ("0", _AS_WRITTEN),
    "session.enable_quant_qdq_cleanup": ("0", _AS_WRITTEN),
    "session.gqa_value_layout": ("BNSH", "the caches have the model's layout"),
    "session.set_denormal_as_zero": ("0", "kernels have no such mode"),
}
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
# Held while a caller's options have their profiling switched off.
_copying = forking.lock()


class Overrides:
    """What a session's options change in its model."""

    def __init__(self, options: Any) -> None:
        if not isinstance(options, onnxruntime.SessionOptions):
            raise Error(f"`sess_options` must be an onnxruntime.SessionOptions, not {type(options).__name__}")
        _require_supported(options)
        self._options = options
        # By input, with a name or None for each dimension that stays free.
        self._shapes: dict[str, list[inputs.Dimension]] = {}

    def require_kept(self, weights: Collection[str]) -> None:
        """For a saved session, whose weights are already packed."""
        if replaced := set.union(*_given_by_name(_copy(self._options), weights)):
            raise Error(f'`sess_options` replaces weight "{min(replaced)}", which a saved session cannot do')

    def replace_weights(self, model: onnx.ModelProto) -> bool:
        """Whether it has replaced any. It may stand in for data files, so it comes before any is opened."""
        shared, by_name, by_file = _overridden(self._options, model)
        renamed = [_external(f"stridewise:{n}", t, external_entries(t)) for n, t in enumerate(by_file)]
        # Only an external tensor takes its data from `add_external_initializers`.
        awaiting = [_external(tensor.name, tensor, {"location": "unread"}) for tensor in by_name]
        placeholders = map(probes.placeholder, shared - {tensor.name for tensor in by_name})
        found = self._ask(model.graph, [*awaiting, *renamed, *placeholders])
        if elsewhere := shared - found.keys():
            raise Error(f'`sess_options` holds initializer "{min(elsewhere)}" on a GPU; give it on the host')
        for tensor, alias in zip(by_file, renamed):
            _overwrite(tensor, found.pop(alias.name))
        for tensor in by_name:
            _overwrite(tensor, found[tensor.name])
        for graph in _graphs(model.graph):
            _replace_in(graph, {name: found[name] for name in shared})
        return bool(shared or by_name or by_file)

    def fix_dimensions(self, graph: GraphProto) -> None:
        """Those that are still free."""
        named = {}
        for value in graph.input:
            for dimension, size in zip(value.type.tensor_type.shape.dim, self._shapes.get(value.name, ())):
                is_free = not dimension.HasField("dim_value") or dimension.dim_value < 0
                if isinstance(size, int) and size >= 0 and is_free:
                    named[dimension.dim_param] = dimension.dim_value = size
        for value in graph.output:
            for dimension in value.type.tensor_type.shape.dim:
                if dimension.dim_param and dimension.dim_param in named:
                    dimension.dim_value = named[dimension.dim_param]

    def _ask(self, graph: GraphProto, tensors: list[TensorProto]) -> dict[str, TensorProto]:
        """The tensors as ONNX Runtime loads them. It also learns the inputs' shapes."""
        emptied = list(map(_emptied, inputs.run_time_inputs(graph)))
        try:
            probe = probes.Session(
                probes.model(emptied, tensors), _copy(self._options), enable_fallback=False
            )
            self._shapes = {value.name: value.shape[:-1] for value in probe.get_inputs()}
            feeds = {
                value.name: _value([max(size, 0) if isinstance(size, int) else 0 for size in value.shape])
                for value in probe.get_inputs()
            }
            return probes.results(probe, feeds)
        except Exception as error:  # Its exceptions have no common base.
            raise Error(f"`sess_options` cannot be applied to this model: {error}") from None


def _require_supported(options: Any) -> None:
    for key, (default, reason) in _REFUSED_ENTRIES.items():
        if (value := _entry(options, key)) not in ("", default):
            raise Error(f'`sess_options` sets "{key}" to "{value}", but {reason}; remove that entry')
    # Releases before 1.22 cannot hold any.
    if hasattr(options, "has_providers") and options.has_providers():
        raise Error(
            "`sess_options` chooses providers, which cannot be read from it; list them in `providers`"
        )
    if options.optimized_model_filepath:
        warnings.warn("`optimized_model_filepath` is not written; use Program.save", stacklevel=4)
    if options.enable_profiling:
        warnings.warn("`enable_profiling` writes no profile; use `stridewise perf`", stacklevel=4)


def _entry(options: Any, key: str) -> str:
    try:
        return options.get_session_config_entry(key)
    except RuntimeError:
        return ""


def _copy(options: Any) -> Any:
    """One that writes no file. Only a session can copy options, and this one is never initialised."""
    with _copying:
        profiling, options.enable_profiling = options.enable_profiling, False
        try:
            copy = native.InferenceSession(options, probes.model([], []), False, False).session_options
        except Exception as error:  # Its exceptions have no common base.
            raise Error(f"ONNX Runtime rejects `sess_options`: {error}") from None
        finally:
            options.enable_profiling = profiling
    copy.optimized_model_filepath, copy.log_severity_level = "", probes.QUIET
    # Older releases override dimensions only when they optimise.
    copy.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    return copy


def _overridden(
    options: Any, model: onnx.ModelProto
) -> tuple[set[str], list[TensorProto], list[TensorProto]]:
    """The names given to `add_initializer`, and the tensors whose data is given by name and by file."""
    scratch = _copy(options)
    shared, external = _given_by_name(scratch, ordering.weight_names(model.graph))
    by_name = [tensor for tensor in model.graph.initializer if tensor.name in external]

    in_files = [t for t in model_file.stored_tensors(model) if _location(t) and t.name not in external]
    files = set(map(_location, in_files))
    if not _entry(options, _DATA_FOLDER):
        # Older releases lack it.
        add = getattr(scratch, "add_external_initializers_from_files_in_memory", None)
        files = _taken(files, lambda file: add([file], [b"\0"], [1])) if add else set()
    return shared, by_name, [tensor for tensor in in_files if _location(tensor) in files]


def _given_by_name(scratch: Any, names: Collection[str]) -> tuple[set[str], set[str]]:
    """To `add_initializer`, and to `add_external_initializers`."""
    value = _value([1])
    shared = _taken(names, lambda name: scratch.add_initializer(name, value))
    return shared, _taken(names, lambda name: scratch.add_external_initializers([name], [value]))


def _taken(names: Iterable[str], add: Callable[[str], None]) -> set[str]:
    """Options refuse a name that they already hold."""
    taken = set()
    for name in filter(None, names):
        try:
            add(name)
        except RuntimeError as error:
            if "already been added" not in str(error):
                raise
            taken.add(name)
    return taken


def _graphs(graph: GraphProto) -> list[GraphProto]:
    return [graph, *(inner for node in ordering.all_nodes(graph.node) for inner in ordering.subgraphs(node))]


def _constants(graph: GraphProto) -> list[onnx.NodeProto]:
    """ONNX Runtime makes initializers of them."""
    nodes = (node for node in graph.node if node.domain in ("", "ai.onnx"))
    return [node for node in nodes if node.op_type == "Constant" and node.output]


def _replace_in(graph: GraphProto, given: Mapping[str, TensorProto]) -> None:
    for tensor in graph.initializer:
        if tensor.name in given:
            _overwrite(tensor, given[tensor.name])
    for sparse in [each for each in graph.sparse_initializer if each.values.name in given]:
        graph.initializer.append(given[sparse.values.name])
        graph.sparse_initializer.remove(sparse)
    for node in _constants(graph):
        if node.output[0] in given:
            del node.attribute[:]
            node.attribute.append(helper.make_attribute("value", given[node.output[0]]))


def _overwrite(tensor: TensorProto, given: TensorProto) -> None:
    if (given.data_type, given.dims) != (tensor.data_type, tensor.dims):
        raise Error(
            f'`sess_options` gives initializer "{tensor.name}" as {_described(given)}, '
            f"but the model has {_described(tensor)}"
        )
    name = tensor.name
    tensor.CopyFrom(given)
    tensor.name = name


def _described(tensor: TensorProto) -> str:
    return f"{TensorProto.DataType.Name(tensor.data_type).lower()}{list(tensor.dims)}"


def _location(tensor: TensorProto) -> str:
    """That of its data file, if that is not the model's own."""
    location = external_entries(tensor).get("location", "")
    is_external = tensor.data_location == TensorProto.EXTERNAL
    return location if is_external and location != model_file.OWN_FILE else ""


def _external(name: str, like: TensorProto, entries: Mapping[str, str]) -> TensorProto:
    tensor = TensorProto(name=name, data_type=like.data_type, dims=like.dims)
    tensor.data_location = TensorProto.EXTERNAL
    # ONNX Runtime rejects our own entries.
    for key in entries.keys() & {"location", "offset", "length"}:
        tensor.external_data.add(key=key, value=entries[key])
    return tensor


def _emptied(value: ValueInfoProto) -> ValueInfoProto:
    """With a last axis of length 0, so that feeding it costs nothing."""
    empty = helper.make_tensor_value_info(value.name, TensorProto.FLOAT, [])
    empty.type.tensor_type.shape.dim.extend(value.type.tensor_type.shape.dim)
    empty.type.tensor_type.shape.dim.add(dim_value=0)
    return empty


def _value(shape: list[int]) -> onnxruntime.OrtValue:
    return onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(shape, np.float32))
