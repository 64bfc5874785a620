"""An ONNX model that a session compiles as runs need it."""

import functools
import warnings
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

from stridewise import api
from stridewise.dialects.building import arguments
from stridewise.frontends.onnx import importer, ordering
from stridewise.patterns.definition import Pattern, as_patterns
from stridewise.sessions.compiling import declarations
from stridewise.sessions.compiling.calibration import checked_samples
from stridewise.sessions.compiling.compiler import Compiler
from stridewise.sessions.compiling.model import HeldModel
from stridewise.sessions.compiling.sources import HelperSource
from stridewise.sessions.compiling.stage_plan import StagePlan
from stridewise.sessions.compiling.weights import Weights
from stridewise.sessions.engine import Engine
from stridewise.sessions.functions import Functions
from stridewise.sessions.ort.providers import Settings
from stridewise.sessions.running import Running
from stridewise.sessions.steps import Steps
from stridewise.targets import chips

if TYPE_CHECKING:
    from stridewise.sessions.ort.session_options import Overrides


class OpenedModel:
    def __init__(
        self,
        model: Any,
        overrides: "Overrides | None",
        *,
        shapes: Any = None,
        dims: Any = None,
        input_strides: Any = None,
        keep_f32: Collection[str] = (),
        patterns: Iterable[Pattern] = (),
        calibration: object = None,
    ) -> None:
        api.require_types(shapes=shapes, dims=dims, input_strides=input_strides, keep_f32=keep_f32)
        self._held = HeldModel(model, overrides.replace_weights if overrides else None)
        self.files, proto = self._held.sources, self._held.proto
        self._graph, coding = importer.importable_graph(proto)
        self._ranges = declarations.fix_dimensions(proto.graph, shapes or {}, dims or {}, input_strides or {})
        if overrides:
            overrides.fix_dimensions(proto.graph)
        self.signature = declarations.signature_of(proto, self._graph, coding, self._ranges)
        self._options = {"keep_f32": self._kept(keep_f32), "patterns": as_patterns(patterns)}
        self._samples = [] if calibration is None else checked_samples(calibration, self.signature)

    def default_chip(self, device: str | None) -> str:
        return chips.default_name(device)

    def start(self, settings: Settings, cache_size: int, weights: Weights | None = None) -> Running:
        """Models that are given the same `weights` hold each constant once between them."""
        targets = api.choose_targets(settings.target, settings.device)
        engine = Engine([target.name for target in targets], settings.device, cache_size, settings.precision)
        options = {"precision": settings.precision, "calibration": self._samples, **self._options}
        compiler = Compiler(
            self._held, self.signature, engine, targets, settings, options, weights or Weights()
        )
        functions, graph = Functions(engine), self._graph
        functions.source_of = functools.partial(HelperSource, compiler)

        def plan(overridden: frozenset[str]) -> Steps:
            fed = sorted(graph.names[name] for name in overridden)
            return StagePlan(compiler, functions, graph, repr(fed), overridden=fed).steps()

        running = Running(self.signature, engine, functions, plan)
        running.steps_for(frozenset())
        if self._ranges:
            running.rehearse()
        return running

    def _kept(self, keep_f32: Collection[str]) -> set[str]:
        """A stage is told only of the names that it has, so the unknown ones are reported here."""
        names, proto = [keep_f32] if isinstance(keep_f32, str) else keep_f32 or (), self._held.proto
        kept = {arguments.text(name, "each name in `keep_f32`") for name in names}
        nodes = ordering.all_nodes(proto.graph.node)
        absent = kept - {word for node in nodes for word in (ordering.label(node), node.op_type)}
        if absent and not proto.functions:
            warnings.warn(
                f"keep_f32 has no effect for {sorted(absent)}: no such node or operator", stacklevel=4
            )
        return kept
