"""Chooses the nodes of one graph that the provider takes."""

from typing import NamedTuple

import onnx
from onnx import ValueInfoProto

from stridewise.errors import Error
from stridewise.frontends.onnx import audit, tensors
from stridewise.ort import partition
from stridewise.ort.c_api import Api, Handle
from stridewise.ort.graphs import Reader
from stridewise.sessions.ort.providers import NAME
from stridewise.support import packing

# Earlier releases do not give a piece the values that its branches and bodies take from around them.
_PASSES_CAPTURES = (1, 27)
# ONNX Runtime rewrites it as a Loop, and asks again. A piece inside would not survive that.
_EXPANDED_LATER = b"SequenceMap"


class Left(NamedTuple):
    """A node that we do not run."""

    label: str
    operator: str
    reason: str


class Claim(NamedTuple):
    pieces: list[list[Handle]]
    left: list[Left]


def claim(api: Api, graph: Handle) -> Claim:
    """ONNX Runtime asks about a branch or a body first. It is left alone if its node can be taken whole."""
    judge, parent = _Judge(api, graph), api.Graph_GetParentNode(graph)
    if parent and (api.Node_GetOperatorType(parent) == _EXPANDED_LATER or judge.takes_anywhere(parent)):
        return Claim([], [])
    handles, reader = api.listed("Graph_GetNodes", graph), judge.reader
    owners = [api.Node_GetEpName(node) for node in handles]
    reasons = {n: judge.refusal(node) for n, node in enumerate(handles) if owners[n] != NAME.encode()}
    declined = {n for n, owner in enumerate(owners) if owner or reasons[n]}
    edges = [(reader.reads(node), reader.writes(node)) for node in handles]
    names = {value: reader.name(value) for reads, writes in edges for value in reads + writes}
    pieces, blocked = partition.partition(
        [partition.Node(*([names[value] for value in side] for side in edge)) for edge in edges],
        declined,
        outputs=set(map(reader.name, api.listed("Graph_GetOutputs", graph))),
        constants={name for value, name in names.items() if api.ValueInfo_IsConstantInitializer(value)},
        confined=[
            names[value] for value, each in judge.values.items() if value in names and not _can_cross(each)
        ],
    )
    reasons |= {
        n: f'"{name}" is not a tensor of whole bytes, and would have to be handed over'
        for n, name in blocked.items()
    }
    left = [Left(*reader.label(handles[n]), reason) for n, reason in sorted(reasons.items()) if reason]
    return Claim([[handles[n] for n in piece] for piece in pieces], left)


class _Judge:
    def __init__(self, api: Api, graph: Handle) -> None:
        self._api, self.reader = api, Reader(api)
        self._empty = self.reader.model(graph)
        self.values: dict[Handle, ValueInfoProto] = {}

    def refusal(self, node: Handle) -> str:
        """Empty for a node that we can compile, as far as can be told without shapes."""
        if self._api.release < _PASSES_CAPTURES and self._api.Node_GetNumImplicitInputs(node):
            return "this release of ONNX Runtime hands over only the nodes inside it"
        model = onnx.ModelProto()
        model.CopyFrom(self._empty)
        try:
            self.reader.node(node, model.graph.node.add())
            model.graph.input.extend(map(self._value, dict.fromkeys(self.reader.reads(node))))
            model.graph.output.extend(map(self._value, self.reader.writes(node)))
            return next((each.reason for each in audit.audit(model) if not each.runs_in_session), "")
        except Error as error:
            return str(error)

    def takes_anywhere(self, node: Handle) -> bool:
        """Whichever of its neighbours are taken."""
        edges = self.reader.reads(node) + self.reader.writes(node)
        is_free = not self._api.Node_GetEpName(node) and not self.refusal(node)
        return is_free and all(_can_cross(self._value(value)) for value in edges)

    def _value(self, value: Handle) -> ValueInfoProto:
        if value not in self.values:
            self.values[value] = self.reader.value(value)
        return self.values[value]


def _can_cross(value: ValueInfoProto) -> bool:
    """Whether ONNX Runtime and NumPy hold it alike."""
    try:
        dtype = tensors.dtype_for(value.type.tensor_type.elem_type)
    except Error:
        return False
    return packing.nbytes(8, dtype) == 8 * dtype.itemsize
