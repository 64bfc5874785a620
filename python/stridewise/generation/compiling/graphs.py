"""The model's graph twice over, each time between the buffers of its caches: the step, and the prefill."""

import copy
import math
from collections.abc import Collection, Mapping

import numpy as np
import onnx

from stridewise.dialects.building.assumptions import shaped
from stridewise.dialects.building.tensor import Tensor
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx import importer, ordering, snapshot
from stridewise.frontends.onnx.constants import Constants
from stridewise.generation.compiling import choosing
from stridewise.generation.compiling.caches import unstacked
from stridewise.generation.compiling.inputs import Inputs, Lengths, no_cache, no_decoder
from stridewise.generation.compiling.last_row import last_row
from stridewise.generation.decoder import (
    NEW,
    PAST,
    STEP_INPUTS,
    TOKENS,
)
from stridewise.passes.update_caches import updated_with
from stridewise.support import dtypes, sizes
from stridewise.support.sizes import Dim

# A longer prompt is cached in parts, so that the arena stays small.
_MOST_AT_ONCE = 2048
# Products are not split for a prompt this long, which would pad their weights and so keep a second copy.
_USUAL_PAST, _USUAL_PROMPT = 1024, 1024
_WINDOWED = "sliding_window_cache"


class Graphs:
    def __init__(
        self, model: snapshot.Model, inputs: Inputs, logits: str, max_length: int, narrow: np.dtype | None
    ) -> None:
        """Caches of f32 are kept in the `narrow` type, if there is one."""
        self._model, self._inputs, self._max_length, self._narrow = model, inputs, max_length, narrow
        self._main, _ = importer.importable_graph(_with_whole_caches(model.proto))
        self._outputs = [value.name for value in model.proto.graph.output]
        self._logits = logits if logits in self._outputs else self._outputs[0]
        self.past = Dim(PAST, 0, max_length - 1, usual=min(_USUAL_PAST, max_length - 1))

    def step(self) -> tuple[Graph, int]:
        """With the vocabulary's size. It returns all else that the model does, for the caches among it."""
        g = Graph()
        given = _step_inputs(g, 1)
        _, outputs = self._import(g, given[TOKENS], Lengths(self.past, 1), self._outputs)
        logits = outputs.pop(self._logits, None)
        shape = () if logits is None else logits.shape
        is_a_row = shape and sizes.is_fixed(shape) and math.prod(shape[:-1]) == 1 < shape[-1]
        if logits is None or not is_a_row or not dtypes.is_float(logits.dtype):
            raise no_decoder(f'output "{self._logits}" is not the logits of one token')
        choosing.output_choices(g, logits, given)
        for name, value in outputs.items():
            g.output(name, value)
        return g, shape[-1]

    def prefill(self, returned: Mapping[str, str], vocabulary: int | None) -> Graph:
        """`returned` has the output that each buffer is. With no vocabulary, it computes no logits."""
        g, is_merged = Graph(), self._inputs.is_merged
        most = self._max_length if is_merged else min(self._max_length, _MOST_AT_ONCE)
        at = Lengths(
            0 if is_merged else Dim(PAST, 0, self._max_length - 1, usual=1),
            Dim(NEW, 1, most, usual=min(_USUAL_PROMPT, most)),
        )
        given = _step_inputs(g, at.new) if vocabulary else {TOKENS: g.input(TOKENS, (at.new,), "i32")}
        wanted = [name for name in self._outputs if vocabulary or name != self._logits]
        (buffers, outputs), cached = self._import(g, given[TOKENS], at, wanted), []
        for cache in self._inputs.caches.values():
            for name in cache.parts:
                if (value := outputs.get(returned[name])) is None or (is_merged and cache.axis is None):
                    raise no_cache(name)
                if is_merged and cache.axis:
                    value = _written(g, buffers[name], value, cache.axis % value.ndim, at.new)
                g.output(returned[name], value)
                cached.append(value)
        if vocabulary:
            logits = outputs[self._logits]
            if len(axes := [axis for axis, size in enumerate(logits.shape[:-1]) if size != 1]) == 1:
                logits = last_row(g, logits, axes[0], cached)
            if math.prod(logits.shape) != vocabulary:
                raise no_decoder(f'output "{self._logits}" has no row for each token')
            choosing.output_choices(g, logits, given)
        return g

    def _import(
        self, g: Graph, tokens: Tensor, at: Lengths, wanted: Collection[str]
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The buffers, and the wanted outputs."""
        buffers: dict[str, Tensor] = {}
        for cache in self._inputs.caches.values():
            buffers |= cache.buffers(g, self._max_length, self._narrow)
        walker = importer.Importer(g, self._model.path, Constants({"the tokens": tokens, **buffers}))
        inputs = self._inputs.values(g, tokens, buffers, at).values()
        positions = [position for position, name in enumerate(self._outputs) if name in wanted]
        results = zip(positions, importer.import_graph(walker, self._main, inputs, positions))
        return buffers, {
            name: g.contiguous(value[index]) if index else value
            for position, value in results
            if isinstance(value, Tensor)
            for name, index in unstacked(self._outputs[position], value.shape).items()
        }


def _step_inputs(g: Graph, tokens: sizes.Int) -> dict[str, Tensor]:
    return {
        name: g.input(name, (tokens,) if name == TOKENS else spec.shape, spec.dtype)
        for name, spec in STEP_INPUTS.items()
    }


def _with_whole_caches(model: onnx.ModelProto) -> onnx.ModelProto:
    """GroupQueryAttention may keep only its window's keys. With all of them, it attends to the same."""

    def windowed(model: onnx.ModelProto) -> list[onnx.AttributeProto]:
        nodes = (
            node for node in ordering.all_nodes(model.graph.node) if node.op_type == "GroupQueryAttention"
        )
        return [each for node in nodes for each in node.attribute if each.name == _WINDOWED]

    model = copy.deepcopy(model) if windowed(model) else model
    for attribute in windowed(model):
        attribute.i = 0
    return model


def _written(g: Graph, buffer: Tensor, rows: Tensor, axis: int, count: sizes.Int) -> Tensor:
    """At the start of the buffer."""
    shape = [count if other == axis else size for other, size in enumerate(buffer.shape)]
    rows = shaped(g, rows, shape, f"with no past, a cache of shape {rows.shape} is not just the new tokens'")
    return updated_with(buffer, rows, axis, 0)
