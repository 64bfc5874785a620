"""From a model to a `Decoder`, whose two programs share their weights."""

import contextlib
import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mlir import ir
from mlir.dialects import func

from stridewise import api
from stridewise.codegen.compilation.assemble import assemble_without_constants
from stridewise.codegen.compilation.fingerprint import compiler_fingerprint
from stridewise.codegen.compilation.replay import assemble_for_replay
from stridewise.dialects import module as modules
from stridewise.dialects import ops, ranges
from stridewise.errors import Error, quoted
from stridewise.frontends.graph import Graph, module_of
from stridewise.frontends.onnx import importer, model_file, snapshot
from stridewise.generation import folder
from stridewise.generation.compiling.graphs import Graphs
from stridewise.generation.compiling.inputs import Inputs, no_cache
from stridewise.generation.decoder import DRAWN, LIKELIEST, NEW, PAST, POSITION, Decoder
from stridewise.passes.cleanup import erase_dead_ops
from stridewise.passes.pipeline import PASSES, STATE_PASSES, run_passes
from stridewise.runtime.executable import Executable
from stridewise.runtime.plan import Plan
from stridewise.sessions.compiling.store import ProgramStore
from stridewise.sessions.compiling.weights import Weights
from stridewise.support import cache, dtypes, limits, sizes
from stridewise.support.sizes import Dim, Requirement
from stridewise.targets.target import Target

_KEYWORDS = ("target", "dims", "precision", "keep_f32", "patterns", "tune")
# A model's own limit may be so great that its caches would fill the device.
_USUAL_MAX_LENGTH = 4096
_BEFORE_THE_PIPELINE = [PASSES["record-requirements"], STATE_PASSES["update-caches"]]

_Assemble = Callable[[func.FuncOp, Target], tuple[Plan, dict[int, ir.Value]]]


class Compiled(NamedTuple):
    decoder: Decoder
    compilations: int
    # Those that it was read from.
    files: list[Path]


def compile_decoder(
    model: Any, max_length: int | None, device: str | None, keywords: dict[str, Any]
) -> Compiled:
    if unknown := [name for name in keywords if name not in _KEYWORDS]:
        raise Error(
            f'a generator takes no keyword "{unknown[0]}"; of `compile`\'s, it takes {quoted(_KEYWORDS)}'
        )
    api.require_types(**{name: value for name, value in keywords.items() if name != "patterns"})
    targets = api.choose_targets(keywords.get("target"), device)
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    settings = folder.Settings(path and folder.home_of(path))
    loaded = snapshot.load(folder.decoder_file(path, settings) if path and path.is_dir() else model)
    files = [*model_file.files_of(*loaded), *settings.files]
    compiler = _Compiler(targets, keywords)
    # Patterns and tuning depend on more than their arguments, and `keep_f32` has a warning to give.
    is_cached = path and not any(map(keywords.get, ("patterns", "tune", "keep_f32")))
    chips = [(chip.name, chip.compute_units, chip.chiplets) for chip in targets]
    given = repr([chips, max_length, keywords.get("precision"), keywords.get("dims"), settings.contents])
    key = cache.digest(compiler_fingerprint(), "generator", given, loaded.proto.SerializeToString())
    if is_cached and (decoder := compiler.read(key)):
        return Compiled(decoder, 0, files)
    decoder = compiler.compile(loaded, settings, max_length)
    if is_cached:
        compiler.write(key, decoder)
    return Compiled(decoder, len(decoder.programs), files)


class _Compiler:
    def __init__(self, targets: Sequence[Target], keywords: Mapping[str, Any]) -> None:
        self._targets, self._keywords, self._weights = targets, keywords, Weights()
        self._store = ProgramStore(self._weights)

    def read(self, key: str) -> Decoder | None:
        if not (content := self._store.read(key)):
            return None
        entry = json.loads(content)
        programs = [program for each in entry["programs"] if (program := self._store.get(each))]
        return Decoder.of(programs, entry) if len(programs) == len(entry["programs"]) else None

    def write(self, key: str, decoder: Decoder) -> None:
        if self._store.has_room_for(decoder.programs):
            entry = decoder.facts | {"programs": list(map(self._store.put, decoder.programs))}
            self._store.write(key, json.dumps(entry).encode())

    def compile(self, model: snapshot.Model, settings: folder.Settings, max_length: int | None) -> Decoder:
        dims, precision = self._keywords.get("dims") or {}, str(self._keywords.get("precision"))
        if not all(isinstance(size, int) and size >= 0 for size in dims.values()):
            raise Error(f"a generator's `dims` must be fixed sizes, not {dims!r:.80}")
        inputs = Inputs(model.proto.graph, settings, dims)
        whole = [each.shape[-2] for each in inputs.caches.values() if each.axis is None]
        length = max_length or max(
            min([settings.context_length or _USUAL_MAX_LENGTH, _USUAL_MAX_LENGTH, *whole]), 2
        )
        if length > (most := limits.POSITIONS.most):
            raise Error(f"`max_length` is {length:,}, but can be at most {most:,}")
        if length > min(whole, default=length):
            raise Error(
                f"`max_length` is {length:,}, but the model's cache has room for {min(whole):,} tokens"
            )
        # Attention would round them as it loads.
        is_narrowed = precision in ("f16", "bf16") and not self._keywords.get("keep_f32")
        graphs = Graphs(
            model, inputs, settings.logits, length, dtypes.BY_NAME[precision] if is_narrowed else None
        )

        graph, vocabulary = graphs.step()
        buffers = [name for each in inputs.caches.values() for name in each.parts]
        module, returned = _with_caches(graph, buffers)
        required = ranges.requirements(modules.main_graph(module))
        length = _longest_text(required, graphs.past, may_shorten=max_length is None)
        step = self._program(module, partial(assemble_for_replay, dim=graphs.past, source=POSITION))
        prefill = None
        if not inputs.takes_one_token:
            prefill = self._program(_prefill(graphs, returned, vocabulary), assemble_without_constants)
        return Decoder(step, prefill, length, vocabulary, settings.stop)

    def _program(self, module: ir.Module, assemble: _Assemble) -> Executable:
        options = {name: self._keywords.get(name) or () for name in ("keep_f32", "patterns")}
        run_passes(module, api.pipeline(precision=self._keywords.get("precision"), **options))
        plans, shared = [], None
        for fused, target in api.graph_for_each(module, self._targets, tune=bool(self._keywords.get("tune"))):
            plan, constants = assemble(fused, target)
            shared = self._weights.share(constants) if shared is None else shared
            plans.append(plan)
        return Executable(plans, shared)


def _prefill(graphs: Graphs, returned: Mapping[str, str], vocabulary: int) -> ir.Module:
    """A head that was traced for one token is left to the step."""
    with contextlib.suppress(Error):
        module, _ = _with_caches(graphs.prefill(returned, vocabulary), returned)
        sizes.check(ranges.requirements(modules.main_graph(module)), sizes.Point({PAST: 0, NEW: 2}))
        return module
    return _with_caches(graphs.prefill(returned, None), returned)[0]


def _with_caches(graph: Graph, wanted: Collection[str]) -> tuple[ir.Module, dict[str, str]]:
    """Its module with every cache updated in place, and by the name of each the output that it is."""
    importer.erase_dead_ops(graph)
    module = module_of(graph)
    run_passes(module, _BEFORE_THE_PIPELINE)
    main = modules.main_graph(module)
    inputs, outputs = modules.input_names(main), dict(zip(modules.output_names(main), modules.returned(main)))
    updates = {name: x.owner for name, x in outputs.items() if isinstance(x.owner, ops.Update)}
    caches = {inputs[update.input.arg_number]: name for name, update in updates.items()}
    if missing := [name for name in wanted if name not in caches]:
        raise no_cache(missing[0])
    kept = [name for name in outputs if name in (*LIKELIEST, *DRAWN, *caches.values())]
    with modules.working_on(module):
        modules.set_returned(main, [outputs[name] for name in kept])
        modules.set_names(main, inputs, kept)
        erase_dead_ops(main)
    return module, caches


def _longest_text(requirements: Sequence[Requirement], past: Dim, *, may_shorten: bool) -> int:
    """A step tests no requirement, so all are tested here. A text's last token takes no step."""
    for position in range(past.greatest if requirements else 0):
        try:
            sizes.check(requirements, sizes.Point({past.name: position}))
        except sizes.Refused as refusal:
            if may_shorten and position:
                return position + 1
            raise Error(f"`max_length` can be at most {position + 1:,} for this model: {refusal}") from None
    return past.greatest + 1
