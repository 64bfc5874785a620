"""Which operators can be imported, and which ones a model needs beyond those."""

from collections.abc import Iterable, Iterator, Mapping

import onnx
from onnx import FunctionProto, NodeProto
from onnx.defs import OpSchema

import stridewise.frontends.onnx.operators  # noqa: F401  (fills the registry)
from stridewise.errors import Error
from stridewise.frontends.onnx import ordering, schemas, seeding, vendor_attributes
from stridewise.frontends.onnx.registry import OPERATORS

# A model's own functions, by qualified name and overload.
Functions = Mapping[tuple[str, str], FunctionProto]


def operator_names() -> list[str]:
    """Those with a function of ours. Others may still be imported through ONNX's definition of them."""
    return sorted(name for name in OPERATORS if not name.startswith(f"{seeding.PRIVATE_DOMAIN}."))


def families() -> dict[str, list[str]]:
    """The same names, by the module that defines them."""
    found: dict[str, list[str]] = {}
    for name in operator_names():
        found.setdefault(OPERATORS[name].family, []).append(name)
    return dict(sorted(found.items()))


def qualified_name(domain: str, name: str) -> str:
    return f"{domain}.{name}" if schemas.domain_of(domain) else name


def operator_name(node: NodeProto) -> str:
    return qualified_name(node.domain, node.op_type)


def local_functions(model: onnx.ModelProto) -> Functions:
    return {(qualified_name(f.domain, f.name), f.overload): f for f in model.functions}


def function_key(node: NodeProto) -> tuple[str, str]:
    return operator_name(node), node.overload


def definition(node: NodeProto, opsets: Mapping[str, int]) -> tuple[int, OpSchema | None]:
    """The opset that a node is read in, and its schema. A vendor's operator has only our signature."""
    domain = schemas.domain_of(node.domain)
    operator = OPERATORS.get(qualified_name(domain, node.op_type))
    # ONNX Runtime's tools do not always list their own domain.
    if domain not in opsets and not (domain and operator):
        raise Error(f'the model does not say which opset of "{domain or "ai.onnx"}" it uses')
    opset = opsets.get(domain, 1)
    schema = schemas.find(node.op_type, domain, opset)
    if schema is None and not (operator and (domain or operator.in_any_opset)):
        raise Error(f"the operator does not exist in opset {opset}, which the model uses")
    if schema is None and operator:
        vendor_attributes.check(operator, node)
    return opset, schema


def require_supported(nodes: list[NodeProto], functions: Functions) -> None:
    # A branch that is never taken may hold anything, so branches only add to a refusal that is certain.
    if not any(unsupported(nodes, dict(functions), in_subgraphs=False)):
        return
    users: dict[str, list[str]] = {}
    for node in unsupported(nodes, dict(functions), in_subgraphs=True):
        users.setdefault(operator_name(node), []).append(ordering.label(node))
    listed = ", ".join(
        f'{name} (node "{first}"{f" and {len(others)} more" if others else ""})'
        for name, (first, *others) in sorted(users.items())
    )
    if set(users) <= set(seeding.RANDOM_OPERATORS):
        raise Error(
            f"unsupported operator here: {listed}; random numbers are drawn only by sw.InferenceSession, "
            "and only outside subgraphs and functions"
        )
    raise Error(
        f"unsupported operator{'s' * (len(users) > 1)}: {listed}; export the model without "
        f"{'them' if len(users) > 1 else 'it'}, or cut it there with onnx.utils.extract_model"
    )


def unsupported(
    nodes: Iterable[NodeProto], unvisited: dict[tuple[str, str], FunctionProto], *, in_subgraphs: bool
) -> Iterator[NodeProto]:
    for node in nodes:
        key = function_key(node)
        if key in unvisited:
            function, unvisited[key] = unvisited[key], FunctionProto()
            needed = ordering.needed_nodes(function.node, function.output)
            yield from unsupported(needed, unvisited, in_subgraphs=in_subgraphs)
        elif key[0] not in OPERATORS:
            schema = schemas.find(
                node.op_type, schemas.domain_of(node.domain), onnx.defs.onnx_opset_version()
            )
            if schema is None or not schemas.has_body(schema):
                yield node
        for graph in ordering.subgraphs(node) if in_subgraphs else ():
            yield from unsupported(graph.node, unvisited, in_subgraphs=True)
