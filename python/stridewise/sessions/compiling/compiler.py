"""Turns a session's graphs into programs, which share their weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stridewise import api
from stridewise.codegen.compilation.assemble import assemble_without_constants
from stridewise.codegen.compilation.fingerprint import compiler_fingerprint
from stridewise.dialects import module as modules
from stridewise.dialects import ranges
from stridewise.dialects.locations import nodes_of
from stridewise.dialects.tensor_type import type_of
from stridewise.frontends.graph import Graph, module_of, outputs_of
from stridewise.passes.pipeline import CODES, require_precision, run_passes
from stridewise.runtime.executable import Executable
from stridewise.runtime.plan import Plan, TensorSpec
from stridewise.sessions.compiling.calibration import Sample, for_graph
from stridewise.sessions.compiling.model import HeldModel
from stridewise.sessions.compiling.origins import Origins
from stridewise.sessions.compiling.store import Store
from stridewise.sessions.compiling.weights import Weights
from stridewise.sessions.engine import Engine
from stridewise.sessions.ort.providers import Settings
from stridewise.sessions.signature import Signature
from stridewise.support import cache, size_text
from stridewise.targets.target import Target


class Compiler:
    def __init__(
        self,
        model: HeldModel,
        signature: Signature,
        engine: Engine,
        targets: Sequence[Target],
        settings: Settings,
        options: Mapping[str, Any],
        weights: Weights,
    ) -> None:
        self.samples: list[Sample] = options["calibration"]
        require_precision(options["precision"], is_calibrated=bool(self.samples))
        self.model, self.engine, self.cache_size = model, engine, engine.cache_size
        self._targets, self._tune, self._options = targets, settings.tune, options
        self._weights = weights
        self.origins = Origins([*signature.inputs.values(), *signature.overridable.values()])
        # Patterns and tuning depend on more than their arguments, and samples are not in the key.
        is_plain = not (self._tune or options["patterns"] or self.samples)
        is_cached = (model.is_on_disk or settings.cache_dir) and is_plain
        self.store = Store(self._key(signature) if is_cached else None, weights, settings.cache_dir)

    def compile(self, graph: Graph, samples: list[Sample], *, as_written: bool = False) -> Executable:
        """Uses the graph up. One that is `as_written` gets no precision and no patterns."""
        module = module_of(graph)
        function = modules.main_graph(module)
        if not outputs_of(graph):
            return self._without_kernels(function)
        options = {} if as_written else {**self._options, "calibration": for_graph(samples, function) or None}
        if options.get("precision") in CODES and not samples:
            options["precision"] = "f16"
        if kept := options.get("keep_f32"):
            words = {word for op in modules.body(function) for node in nodes_of(op.location) for word in node}
            options["keep_f32"] = words.intersection(kept)
        run_passes(module, api.pipeline(targets=self._targets, output_layout="dense", **options))
        plans, shared = [], None
        for fused, target in api.graph_for_each(module, self._targets, tune=self._tune):
            plan, constants = assemble_without_constants(fused, target)
            shared = self._weights.share(constants) if shared is None else shared
            plans.append(plan)
        self.engine.compilations += 1
        return Executable(plans, shared)

    def _without_kernels(self, function: Any) -> Executable:
        """It only says which inputs its stage's folded outputs are right for."""
        types = zip(modules.input_names(function), map(type_of, function.arguments))
        inputs = {name: TensorSpec(each.dtype, each.shape, each.layout.strides) for name, each in types}
        rest: dict[str, Any] = {
            "dims": ranges.dims_in(function),
            "requirements": tuple(ranges.requirements(function)),
        }
        nothing = np.zeros(0, np.uint8)
        return Executable([Plan(x.name, b"", inputs, {}, (), nothing, 0, (), **rest) for x in self._targets])

    def _key(self, signature: Signature) -> str:
        chips = [(chip.name, chip.compute_units, chip.chiplets) for chip in self._targets]
        declared = [
            (name, axis, dim.name, size_text.spell_range(dim))
            for name, each in signature.inputs.items()
            for axis, dim in each.ranges.items()
        ]
        settings = chips, declared, self._options["precision"], sorted(self._options["keep_f32"])
        # The message holds each weight or its digest.
        return cache.digest(compiler_fingerprint(), repr(settings), self.model.proto.SerializeToString())
