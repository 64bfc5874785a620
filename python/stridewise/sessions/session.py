"""`sw.InferenceSession`: ONNX Runtime's interface, over programs that are compiled as they are needed."""

import copy
import os
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from stridewise.errors import Error, needing_compiler, quoted
from stridewise.runtime import file_format
from stridewise.runtime.gpu_array import GpuArray
from stridewise.sessions import saved, signature, values
from stridewise.sessions.engine import stopped_by
from stridewise.sessions.ort import providers as execution_providers
from stridewise.sessions.packaging import Packaging
from stridewise.sessions.running import Running
from stridewise.sessions.signature import Declared, ModelMetadata, NodeArg
from stridewise.sessions.values import Items, Value
from stridewise.support import files

if TYPE_CHECKING:
    from stridewise.frontends.dimensions import GivenDims, GivenShapes
    from stridewise.patterns.definition import Pattern
    from stridewise.sessions.compiling.opened import OpenedModel
    from stridewise.sessions.ort.adapters import Adapters
    from stridewise.sessions.ort.session_options import Overrides


class InferenceSession:
    """Runs an ONNX model on inputs of any shape. One session may be used from several threads.

    It takes the keywords of `compile`, and `device` as `Program.run` does. Sizes that change become symbolic
    by themselves. Each stage of the model keeps its `cache_size` most recent programs. An option of ONNX
    Runtime's that can change a result is honoured or refused. The model may also be a .swx file.
    """

    def __init__(
        self,
        model: Any = None,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        *,
        device: str | None = None,
        cache_size: int = 32,
        target: str | Sequence[str] | None = None,
        shapes: "GivenShapes | None" = None,
        dims: "GivenDims | None" = None,
        input_strides: Mapping[str, Sequence[int]] | None = None,
        output_layout: str = "dense",
        precision: str | None = None,
        keep_f32: Collection[str] = (),
        patterns: Iterable["Pattern"] = (),
        tune: bool = False,
        calibration: Iterable[Mapping[str, Any]] | None = None,
        disabled_optimizers: Any = None,
        enable_fallback: Any = None,
        read_config_from_model: Any = None,
        path_or_bytes: Any = None,
    ) -> None:
        if not isinstance(output_layout, str) or output_layout != "dense":
            raise Error(f"a session's outputs are dense; use sw.compile for output_layout={output_layout!r}")
        if type(cache_size) is not int or cache_size < 1:
            raise Error(f"`cache_size` must be a number of programs, at least 1, not {cache_size!r}")
        if (model is None) == (path_or_bytes is None):
            raise Error("give the model once: as the first argument, as `model` or as `path_or_bytes`")
        self._keywords = execution_providers.from_keywords(device, target, precision, tune)
        self._sess_options, self._cache_size = sess_options, cache_size
        self._adapters: Adapters | None = None
        self._compiled_before = 0
        source, overrides = path_or_bytes if model is None else model, _overrides(sess_options)
        keywords: dict[str, Any] = {"shapes": shapes, "dims": dims, "input_strides": input_strides}
        keywords |= {"keep_f32": keep_f32, "patterns": patterns, "calibration": calibration}
        self._model: saved.SavedModel | OpenedModel
        if saved.is_saved(source):
            self._model = saved.SavedModel(source, keywords)
            if overrides:
                overrides.require_kept(self._model.signature.weights)
        else:
            with needing_compiler():
                from stridewise.sessions.compiling import opened
            self._model = opened.OpenedModel(source, overrides, **keywords)
        self._signature = self._model.signature
        self._outputs = {each.name: n for n, each in enumerate(self._signature.outputs)}
        self._settings = self._settings_for(providers, provider_options)
        self._running = self._model.start(self._settings, cache_size)

    @property
    def compilations(self) -> int:
        """How many programs it has compiled so far. Those read from the disk cache or a file do not count."""
        return self._compiled_before + self._running.engine.compilations

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes all that it has compiled to one file, which a session runs with no compiler."""
        files.require_apart(path, self._model.files)
        file_format.write(saved.bundle_of(self._running), path)

    def get_inputs(self) -> list[NodeArg]:
        """Each has a `name`, a `type` such as "tensor(float)", and a `shape` with its symbolic names."""
        return [each.described for each in self._signature.inputs.values()]

    def get_outputs(self) -> list[NodeArg]:
        return [each.described for each in self._signature.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default value."""
        return [each.described for each in self._signature.overridable.values()]

    def get_providers(self) -> list[str]:
        return [execution_providers.NAME]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {execution_providers.NAME: self._settings.as_options()}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Another device or precision drops the programs compiled so far."""
        settings = self._settings_for(providers, provider_options)
        if settings != self._settings:
            running = self._model.start(settings, self._cache_size)
            self._compiled_before, self._settings, self._running = self.compilations, settings, running

    def enable_fallback(self) -> None:
        """There is no other provider to fall back to, so a failure is always raised."""

    def disable_fallback(self) -> None:
        """See `enable_fallback`."""

    def get_session_options(self) -> Any:
        import onnxruntime

        return self._sess_options or onnxruntime.SessionOptions()

    def end_profiling(self) -> str:
        """The name of the profile, which is empty since none is written."""
        return ""

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._signature.metadata)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """The named outputs, or all in the model's order. They are on the GPU if any feed is."""
        if isinstance(output_names, str | Mapping) or not isinstance(output_names, Iterable | None):
            raise Error("the first argument of `run` is a list of output names, or None for all of them")
        names = [] if output_names is None else list(output_names)
        running, outputs = self._running, self._signature.outputs
        names = names or [each.name for each in outputs]
        for name in names:
            if not isinstance(name, str) or name not in self._outputs:
                raise Error(f'there is no output "{name}"; the model\'s outputs are: {quoted(self._outputs)}')
        packaging = Packaging(self._signature.coding)
        given = self._checked(input_feed, run_options, packaging)
        arrays = [x for name, value in given.items() for _, x in values.flattened(name, value)]
        on_gpu = any(isinstance(array, GpuArray) for array in arrays)
        running.engine.choose_device(arrays)
        with stopped_by(run_options), running.engine.reporting_failures(waits=not on_gpu):
            results = running.run(given)
        return [
            packaging.packed(outputs[n].value, results[n])
            if packaging.applies_to(outputs[n].value)
            else _delivered(_as_declared(outputs[n], results[n]), running, on_gpu)
            for n in map(self._outputs.__getitem__, names)
        ]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """As `run`, with `onnxruntime.OrtValue`s. Its results are on the host."""
        from stridewise.sessions.ort.ort_values import from_ort_values, to_ort_value

        results = self.run(output_names, from_ort_values(input_dict_ort_values), run_options)
        return list(map(to_ort_value, results))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Runs in a new thread, and calls back with the results, `user_data` and any error's message."""

        def work(feeds: Mapping[str, Any]) -> None:
            try:
                results, failure = self.run(output_names, feeds, run_options), ""
            except Exception as error:  # The caller may be waiting for the callback.
                results, failure = [], str(error) or repr(error)
            callback(results, user_data, failure)

        threading.Thread(target=work, args=[dict(input_feed)]).start()

    def io_binding(self) -> NoReturn:
        raise Error("a session has no I/O binding; feed it GPU arrays, or use sw.compile and Program.bind")

    def _settings_for(self, providers: Any, provider_options: Any) -> execution_providers.Settings:
        return execution_providers.settings(
            self._keywords, providers, provider_options, self._model.default_chip
        )

    def _checked(self, feeds: Mapping[str, Any], run_options: Any, packaging: Packaging) -> dict[str, Value]:
        if not isinstance(feeds, Mapping):
            raise Error(f"pass a dict from input name to array, not {type(feeds).__name__}")
        if run_options is not None:
            feeds = {**feeds, **self._adapter_feeds(run_options)}
        return signature.checked_feeds(feeds, self._signature, packaging)

    def _adapter_feeds(self, run_options: Any) -> Mapping[str, Any]:
        if self._adapters is None:
            with needing_compiler():
                from stridewise.sessions.ort import adapters
            inputs = [*self._signature.inputs.values(), *self._signature.overridable.values()]
            tensors = [each for each in inputs if each.type.startswith("tensor(")]
            self._adapters = adapters.Adapters({x.name: x.dtype for x in tensors if x.dtype is not None})
        return self._adapters.feeds(run_options)


def running_of(session: InferenceSession) -> Running:
    """For the commands. It is no method, since all of a session's are public."""
    return session._running


def _overrides(sess_options: Any) -> "Overrides | None":
    if sess_options is None:
        return None
    # Imported here, as is all that needs ONNX Runtime: most sessions never load it.
    with needing_compiler():
        from stridewise.sessions.ort.session_options import Overrides

    return Overrides(sess_options)


def _as_declared(output: Declared, result: Value) -> Value:
    if result is not None:
        signature.require_declared_type(output, result.dtype)
    return result


def _delivered(value: Value, running: Running, on_gpu: bool) -> Any:
    if isinstance(value, Items):
        return [_delivered(item, running, on_gpu) for item in value.items]
    if value is None:
        return None
    if isinstance(value, np.ndarray):
        # It may be a feed, a folded constant, or the memory of another output.
        return np.array(value, order="C")
    return running.functions.dense(value) if on_gpu else np.asarray(value, order="C")
