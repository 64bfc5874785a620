"""What all `sw` ops share: typed attributes, and one type rule that both builds and verifies."""

import contextlib
import contextvars
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from mlir import ir

from stridewise.dialects import size_attributes, sw
from stridewise.dialects.layout import Layout
from stridewise.dialects.tensor_type import TensorType, type_of
from stridewise.errors import Error
from stridewise.support.sizes import Condition, Int, Requirement, is_fixed, known, possible

# On an anchor: the tiles that its kernel must use. It is no parameter, since it changes no result.
SCHEDULE = "sw.schedule"
# The base of a parameter that may change with the sizes, and is then a dictionary.
ANY_ATTRIBUTE = "any"
_SYMBOL = "symbol_ref"


class Parameter:
    """One of an op's parameters, read as a Python value.

    `base` is the builtin attribute that holds it, by its name in IRDL. With none, the result type holds it.
    """

    def __init__(
        self,
        base: str | None,
        decode: Callable[[Any], Any],
        encode: Callable[[Any], ir.Attribute] | None,
        accepts: Callable[[ir.Attribute], bool] = lambda attribute: True,
    ) -> None:
        self.base = base
        # Text may hold attributes that IRDL lets through and `decode` cannot read.
        self.decode, self.encode, self.accepts = decode, encode, accepts

    def __set_name__(self, owner: type["Op"], name: str) -> None:
        self.name = name
        owner.PARAMETERS = {**owner.PARAMETERS, name: self}

    def __get__(self, op: "Op", owner: type) -> Any:
        if self.encode is None:
            return self.decode(type_of(op.result))
        return self.decode(op.attributes[self.name]) if self.name in op.attributes else None


def integers() -> Parameter:
    return Parameter(
        "dense_array", tuple, lambda values: ir.DenseI64ArrayAttr.get(list(map(_i64, values))), _is_integers
    )


def integer() -> Parameter:
    return Parameter(
        "integer",
        _value,
        lambda value: ir.IntegerAttr.get(ir.IntegerType.get_signless(64), _i64(value)),
        _is_integer,
    )


def sizes() -> Parameter:
    """Integers, some of which may change."""
    return _changing(integers(), tuple, tuple)


def size() -> Parameter:
    return _changing(integer(), lambda value: (value,), _only)


def _changing(fixed: Parameter, listed: Callable[[Any], Any], unlisted: Callable[[Any], Any]) -> Parameter:
    def decode(attribute: ir.Attribute) -> Any:
        if isinstance(attribute, ir.DictAttr):
            return unlisted(size_attributes.read(attribute, "sizes"))
        return fixed.decode(attribute)

    def encode(value: Any) -> ir.Attribute:
        if is_fixed(listed(value)) and fixed.encode:
            return fixed.encode(value)
        return ir.Attribute.parse(size_attributes.spell(sizes=listed(value)))

    return Parameter(ANY_ATTRIBUTE, decode, encode, lambda x: isinstance(x, ir.DictAttr) or fixed.accepts(x))


def _only(values: Sequence[Int]) -> Int:
    require(len(values) == 1, f"one size is wanted, not {len(values)}")
    return values[0]


def real() -> Parameter:
    return Parameter("float", _value, lambda value: ir.FloatAttr.get(ir.F64Type.get(), value), _is_real)


def flag() -> Parameter:
    return Parameter("integer", lambda attribute: bool(attribute.value), ir.BoolAttr.get, _is_integer)


def text() -> Parameter:
    return Parameter("string", _value, ir.StringAttr.get, is_text)


def symbol() -> Parameter:
    """The name of a function."""
    return Parameter(_SYMBOL, _value, ir.FlatSymbolRefAttr.get, _is_symbol)


def path() -> Parameter:
    """As bytes, since a file's name need not be UTF-8."""
    return Parameter(
        "string",
        lambda attribute: os.fsdecode(attribute.value_bytes),
        lambda name: ir.StringAttr.get(os.fsencode(name)),
    )


def result_shape() -> Parameter:
    return Parameter(None, lambda result: result.shape, None)


def result_dtype() -> Parameter:
    return Parameter(None, lambda result: result.dtype, None)


def _value(attribute: ir.Attribute) -> Any:
    return attribute.value


def _i64(value: int) -> int:
    if not -(1 << 63) <= value < 1 << 63:
        raise Error(f"{value} does not fit in 64 bits")
    return value


def _is_integer(attribute: ir.Attribute) -> bool:
    if isinstance(attribute, ir.IntegerAttr):
        return 0 < getattr(attribute.type, "width", 64) <= 64
    return isinstance(attribute, ir.BoolAttr)


def _is_integers(attribute: ir.Attribute) -> bool:
    arrays = (ir.DenseI64ArrayAttr, ir.DenseI32ArrayAttr, ir.DenseI16ArrayAttr, ir.DenseI8ArrayAttr)
    return isinstance(attribute, arrays)


def _is_real(attribute: ir.Attribute) -> bool:
    return isinstance(attribute, ir.FloatAttr)


def _is_symbol(attribute: ir.Attribute) -> bool:
    return isinstance(attribute, ir.FlatSymbolRefAttr)


def is_text(attribute: ir.Attribute) -> bool:
    return isinstance(attribute, ir.StringAttr)


_undecided: contextvars.ContextVar[list[Requirement] | None] = contextvars.ContextVar("rules", default=None)


def require(condition: object, message: str) -> None:
    if not condition:
        raise Error(message)


def require_at_each_size(condition: object, message: str) -> None:
    """For type rules. One that holds for only some sizes passes, and is noted for `undecided_rules`."""
    require(possible(condition) if isinstance(condition, Condition) else condition, message)
    if isinstance(condition, Condition) and (noted := _undecided.get()) is not None and not known(condition):
        noted.append(Requirement(condition, message))


@contextlib.contextmanager
def undecided_rules() -> Iterator[list[Requirement]]:
    token = _undecided.set(noted := list[Requirement]())
    try:
        yield noted
    finally:
        _undecided.reset(token)


OPS: list[type["Op"]] = []
# IRDL gives all of a variadic operand one type, so a type rule's `*others` are this many optional operands.
SPARE_OPERANDS = 6


class Op(ir.OpView):
    OPERATION_NAME: ClassVar[str]
    PARAMETERS: ClassVar[dict[str, Parameter]] = {}
    # The type rule: operand types, then parameters by keyword. It raises Error for an illegal op.
    # Its signature also declares the op to MLIR, so it names each operand.
    infer: ClassVar[Callable[..., TensorType]]
    # With the spare ones, if it has `*others`.
    OPERAND_SLOTS: ClassVar[int] = 0

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name:
            cls.OPERATION_NAME = f"sw.{name}"
            sw.register(cls)
            OPS.append(cls)

    @classmethod
    def build(cls, *operands: ir.Value, layout: Layout | None = None, **parameters: Any) -> ir.Value:
        """Creates the op at the current insertion point. A computed result is dense unless told otherwise."""
        inferred = cls.infer(*map(type_of, operands), **parameters)
        attributes = {
            name: encode(value)
            for name, value in parameters.items()
            if (encode := cls.PARAMETERS[name].encode) and value is not None
        }
        return cls.create(
            TensorType(inferred.dtype, layout or inferred.layout).to_mlir(), operands, attributes
        )

    @classmethod
    def create(cls, result: ir.Type, operands: Sequence[ir.Value], attributes: dict[str, Any]) -> ir.Value:
        """As `build`, from what MLIR holds, and with no check."""
        if cls.OPERAND_SLOTS:
            present = ir.DenseI32ArrayAttr.get([int(n < len(operands)) for n in range(cls.OPERAND_SLOTS)])
            attributes = attributes | {"operandSegmentSizes": present}
        return ir.Operation.create(cls.OPERATION_NAME, [result], list(operands), attributes).result

    @property
    def input(self) -> ir.Value:
        return self.operands[0]

    @property
    def word(self) -> str:
        """What people call it: the kind of an elementwise op, and otherwise its name."""
        name = self.OPERATION_NAME.removeprefix("sw.")
        return self.parameters["kind"] if name in ("unary", "binary") else name

    @property
    def parameters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.PARAMETERS}

    @property
    def functions(self) -> dict[str, Any]:
        """Those that its parameters name, by the parameter."""
        symbols = (name for name, each in self.PARAMETERS.items() if each.base == _SYMBOL)
        named = {name: getattr(self, name) for name in symbols if name in self.attributes}
        return {name: ir.SymbolTable(self.operation.parent.parent)[x] for name, x in named.items()}

    @property
    def changing_parameters(self) -> dict[str, Any]:
        """Of those that are attributes."""
        names = (name for name, parameter in self.PARAMETERS.items() if parameter.base == ANY_ATTRIBUTE)
        return {name: value for name in names if not is_fixed(value := getattr(self, name))}

    def inferred_type(self) -> TensorType:
        return type(self).infer(*map(type_of, self.operands), **self.parameters)

    def rebuild(self, operands: Sequence[ir.Value], layout: Layout | None = None, **changes: Any) -> ir.Value:
        """The same op on other operands. A view derives its layout anew; a compute op keeps its own."""
        if layout is None and not isinstance(self, View):
            layout = type_of(self.result).layout
        with self.location:
            result = self.build(*operands, layout=layout, **self.parameters | changes)
        if SCHEDULE in self.attributes:
            result.owner.attributes[SCHEDULE] = self.attributes[SCHEDULE]
        return result


class View(Op):
    """Reads its operand's memory another way. The result layout is derived, and verified."""

    def derive(self, layout: Layout) -> Layout | None:
        """This view of another layout of the operand, or None if it would need a copy."""
        try:
            return type(self).infer(TensorType(type_of(self.input).dtype, layout), **self.parameters).layout
        except Error:
            return None


class Literal(Op):
    """Dense data that is known when compiling."""


class Looping(Op):
    """Passes a value into a loop, from one step to the next, or out. Its operands may have any layout."""

    # The loop's number. It runs after those with lower ones.
    loop: Any
    steps: Any


class Compute(Op):
    """Takes operands of any layout. The result layout is declared: it says where to store."""


class Map(Compute):
    """Each result element comes from at most one element of each operand."""


class Pointwise(Map):
    """A map that reads every operand at the result's own index."""


class Anchor(Compute):
    """Combines many elements, so it decides the schedule of its kernel."""
