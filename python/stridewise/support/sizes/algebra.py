"""Sizes and conditions: their arithmetic, and proofs of their bounds. Each of the two needs the other."""

from __future__ import annotations

import functools
import hashlib
import math
import numbers
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from stridewise.errors import Error
from stridewise.support.cached import cached_property
from stridewise.support.sizes.spelling import spell_sum

# A size stands wherever an int does, and fails loudly where it cannot, so type checkers may take it for one.
if TYPE_CHECKING:
    _LikeInt = int
else:
    _LikeInt = object

# The greatest size of a dimension that nobody has bounded.
UNBOUNDED = (1 << 31) - 1
_MOST_TERMS, _MOST_FACTORS, _DEEPEST = 1024, 64, 64


class Undecided(Error):
    """Something needs to know a size that changes. Fixing `dims` would help."""

    def __init__(self, what: str, dims: Iterable[Dim]) -> None:
        self.dims = tuple(dims)
        names = " and ".join(f'"{dim.name}"' for dim in self.dims)
        super().__init__(f"{what} must be known when compiling; give {names} a fixed size")

    def __reduce__(self) -> tuple[Any, ...]:
        return Error, self.args


def undecided_in(error: BaseException | None) -> tuple[Dim, ...]:
    """The dimensions behind an error, which is raised anew each time that it is told where it arose."""
    while error is not None and not isinstance(error, Undecided):
        error = error.__cause__ or error.__context__
    return error.dims if error else ()


class _Atom:
    """What a polynomial takes for a variable. Atoms are interned, so they compare by identity."""

    def __init__(self, kind: str, operands: tuple[Int, ...], low: int, high: int, dim: Any = None) -> None:
        # "dim", "//", "min", "max" or "bit_length". A dimension's atom counts its multiples.
        self.kind, self.operands, self.low, self.high, self.dim = kind, operands, low, high, dim
        inner = [atom.key[0] for x in operands if isinstance(x, Size) for atom in x._atoms()]
        spelled = dim._declaration if dim is not None else f"{kind} {operands!r} {list(map(hash, operands))}"
        # The same in every process. An atom comes after those that it is made of.
        self.key: tuple[int, str, int] = (
            max(inner, default=-1) + 1,
            dim.name if dim is not None else "",
            _digest(spelled),
        )
        if self.key[0] > _DEEPEST:
            raise Error("a size's expression is nested too deeply")

    def interned(self) -> _Atom:
        return _ATOMS.setdefault(self.key, self)


_ATOMS: dict[tuple[int, str, int], _Atom] = {}
Monomial = tuple[_Atom, ...]
_Terms = dict[Monomial, int]
_KEY = operator.attrgetter("key")


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def _plain(x: Int) -> Int:
    """A dimension with only one size to take is a number in any arithmetic."""
    return x.least if isinstance(x, Dim) and x.least == x.greatest else x


def _arithmetic(function: Any, *, reflected: bool = False) -> Any:
    # Kernels repeat a few sums very often, and a remembered result brings its hash and its bounds along.
    function = functools.lru_cache(1 << 13, typed=True)(function)

    def apply(self: Size, other: Any) -> Any:
        if not isinstance(other, int | Size):
            if not isinstance(other, numbers.Real):
                return NotImplemented
            other = int(other) if isinstance(other, numbers.Integral) else self._refuse()
        a, b = _plain(self), _plain(other)
        return function(b, a) if reflected else function(a, b)

    return apply


def terms_of(x: Int) -> _Terms:
    return x._terms if isinstance(x, Size) else {(): x} if x else {}


def from_terms(terms: _Terms) -> Int:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    if len(terms) > _MOST_TERMS:
        raise Error("a size's expression has too many terms")
    return Size(terms) if any(terms) else terms.get((), 0)


def _add(a: Int, b: Int, sign: int = 1) -> Int:
    if type(b) is int and not b:
        return a
    terms = dict(terms_of(a))
    for monomial, factor in terms_of(b).items():
        terms[monomial] = terms.get(monomial, 0) + sign * factor
    return from_terms(terms)


def _multiply(a: Int, b: Int) -> Int:
    if not isinstance(a, Size):
        return a * b
    if not isinstance(b, Size):
        return a if b == 1 else from_terms({monomial: factor * b for monomial, factor in a._terms.items()})
    terms: _Terms = {}
    for left, x in a._terms.items():
        for right, y in b._terms.items():
            monomial = tuple(sorted(left + right, key=_KEY))
            if len(monomial) > _MOST_FACTORS:
                raise Error("a size's expression has too many factors")
            terms[monomial] = terms.get(monomial, 0) + x * y
    return from_terms(terms)


def _floor_divide(a: Int, b: Int) -> Int:
    """A divisor of zero is taken for one, as an empty tensor's indices need. Others must rule it out."""
    if is_fixed((a, b)):
        return a // b
    if known(b < 0):
        return -a // -b
    if isinstance(b, Size):
        whole, rest = long_division(a, b)
        if rest != 0 and not known(b >= 0):
            return a * (2 * minimum(maximum(b, 0), 1) - 1) // maximum(abs(b), 1)
        common = math.gcd(divisor(a), divisor(b))
        positive = maximum(b, 1)
        for periods in (0, -1):
            if known(rest >= periods * positive) and known(rest < (periods + 1) * positive):
                return whole + periods
        a, b = (a // common, maximum(b // common, 1))
        corners = [x // y for x in bounds(a) for y in bounds(b)]
        return _of_atom("//", (a, b), min(corners), max(corners)) if isinstance(b, Size) else a // b
    if (exact := from_terms({m: f // b for m, f in terms_of(a).items() if m and not f % b})) != 0:
        return exact + (a - exact * b) // b
    if isinstance(a, Size) and a._terms[_leading(a)] < 0:
        # So -(-a // b) is one quotient, with tight bounds.
        return -((b - 1 - a) // b)
    whole = from_terms({monomial: factor // b for monomial, factor in terms_of(a).items()})
    rest = a - whole * b
    low, high = (bound // b for bound in bounds(rest))
    if low == high or not isinstance(rest, Size):
        return whole + low
    common = math.gcd(b, divisor(rest - constant_of(rest)))
    rest, b = (
        from_terms({monomial: factor // common for monomial, factor in rest._terms.items()}),
        b // common,
    )
    for monomial, factor in terms_of(rest).items():
        # (x // c + y) // b is (x + c y) // (c b).
        if factor == 1 and len(monomial) == 1 and monomial[0].kind == "//":
            x, c = monomial[0].operands
            if isinstance(c, int):
                return whole + (x + c * (rest - Size({monomial: 1}))) // (c * b)
    return whole + _of_atom("//", (rest, b), low, high)


def _of_atom(kind: str, operands: tuple[Int, ...], low: int, high: int) -> Int:
    return low if low == high else Size({(_Atom(kind, operands, low, high).interned(),): 1})


def _at_least(a: Int, b: Int, margin: int = 0) -> Truth:
    slack = a - b - margin
    return Condition(slack) if isinstance(slack, Size) else slack >= 0


class Size(_LikeInt):
    """An integer that depends on some dimensions. It has `int`'s arithmetic, and prints as its expression."""

    def __init__(self, terms: _Terms) -> None:
        self._terms = terms

    __add__ = __radd__ = _arithmetic(_add)
    __sub__ = _arithmetic(functools.partial(_add, sign=-1))
    __rsub__ = _arithmetic(functools.partial(_add, sign=-1), reflected=True)
    __mul__ = __rmul__ = _arithmetic(_multiply)
    __floordiv__, __rfloordiv__ = _arithmetic(_floor_divide), _arithmetic(_floor_divide, reflected=True)
    __mod__ = _arithmetic(lambda a, b: a - a // b * b)
    __rmod__ = _arithmetic(lambda a, b: a - a // b * b, reflected=True)
    __divmod__ = _arithmetic(lambda a, b: (a // b, a % b))
    __rdivmod__ = _arithmetic(lambda a, b: (a // b, a % b), reflected=True)
    __ge__, __le__ = _arithmetic(_at_least), _arithmetic(_at_least, reflected=True)
    __gt__ = _arithmetic(functools.partial(_at_least, margin=1))
    __lt__ = _arithmetic(functools.partial(_at_least, margin=1), reflected=True)

    def __neg__(self) -> Int:
        return _multiply(self, -1)

    def __abs__(self) -> Int:
        return maximum(self, -self)

    def __bool__(self) -> bool:
        return not equal(self, 0)

    def _refuse(self) -> int:
        raise Undecided(f"the size {self}", dims_of(self))

    def _refuse_with(self, other: Any, modulus: Any = None, /) -> Any:
        return self._refuse() if isinstance(other, numbers.Real | Size) else NotImplemented

    __index__ = __int__ = __float__ = bit_length = _refuse
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __rshift__ = __lshift__ = __and__ = _refuse_with

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self._terms == other._terms

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return self._text

    def __reduce__(self) -> tuple[Any, ...]:
        terms = [([(a.kind, a.operands, a.dim) for a in atoms], f) for atoms, f in self._terms.items()]
        return _rebuilt, (terms,)

    @cached_property
    def _hash(self) -> int:
        """The same in every process, since kernels order their terms by it."""
        return hash(frozenset((factor, *(a.key[2] for a in atoms)) for atoms, factor in self._terms.items()))

    @cached_property
    def _text(self) -> str:
        ordered = sorted(self._terms, key=lambda each: (self._terms[each] > 0, rank(each)), reverse=True)
        return spell_sum([(each, self._terms[each]) for each in ordered])

    @cached_property
    def _dims(self) -> tuple[Dim, ...]:
        found = (x for a in self._atoms() for x in ([a.dim] if a.kind == "dim" else dims_of(a.operands)))
        return tuple(sorted(set(found), key=repr))

    @cached_property
    def _usual(self) -> int:
        return _at_usual_sizes(self)

    def _atoms(self) -> set[_Atom]:
        return {atom for monomial in self._terms for atom in monomial}


class Dim(Size):
    """A size from `least` to `greatest`, in steps of `multiple_of`. `usual` only guides speed."""

    def __init__(
        self, name: str, least: int, greatest: int, *, usual: int | None = None, multiple_of: int = 1
    ) -> None:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise Error(f"a dimension's name must be printable text, not {name!r:.80}")
        given = (least, greatest, multiple_of, least if usual is None else usual)
        if not all(isinstance(x, numbers.Integral) and not isinstance(x, bool) for x in given):
            raise Error(f'dimension "{name}": its bounds, `usual` and `multiple_of` must be integers')
        step = self.multiple_of = int(multiple_of)
        if not (0 <= least <= greatest < 1 << 48 and step > 0):
            raise Error(
                f'dimension "{name}" cannot go from {least} to {greatest} in steps of {step}; '
                "it needs 0 <= least <= greatest < 2**48, and a positive `multiple_of`"
            )
        low, high = -(-int(least) // step), int(greatest) // step
        if low > high:
            raise Error(f'dimension "{name}": no multiple of {step} lies between {least} and {greatest}')
        if usual is not None and not least <= usual <= greatest:
            raise Error(f'dimension "{name}": the usual size, {usual}, is not from {least} to {greatest}')
        # By default, the power of two that is midway on a logarithmic scale.
        middle = 1 << (math.isqrt(max(low, 1) * high) - 1).bit_length()
        self.name, self.least, self.greatest = name, low * step, high * step
        self.usual = min(max(middle if usual is None else int(usual) // step, low, 1), high) * step
        atom = _Atom("dim", (), low, high, self).interned()
        super().__init__({(atom,): step} if low < high else terms_of(self.least))

    @property
    def _declaration(self) -> str:
        options = f"usual={self.usual}" + f", multiple_of={self.multiple_of}" * (self.multiple_of > 1)
        return f"Dim({self.name!r}, {self.least}, {self.greatest}, {options})"

    def __reduce__(self) -> tuple[Any, ...]:
        make = functools.partial(Dim, usual=self.usual, multiple_of=self.multiple_of)
        return make, (self.name, self.least, self.greatest)


@dataclass(frozen=True)
class Condition:
    """That `slack` is not negative or, for an equality, that it is zero."""

    slack: Size
    is_equality: bool = False

    def __bool__(self) -> bool:
        if known(self) or not possible(self):
            return known(self)
        raise Undecided(f"whether {self}", dims_of(self))

    def __str__(self) -> str:
        left, right = self.sides
        if isinstance(right, Size) and not isinstance(left, Size):
            return f"{right} {'==' if self.is_equality else '<='} {left}"
        return f"{left} {'==' if self.is_equality else '>='} {right}"

    @property
    def sides(self) -> tuple[Int, Int]:
        left = from_terms({monomial: max(factor, 0) for monomial, factor in self.slack._terms.items()})
        return left, left - self.slack


Int = int | Size
Truth = bool | Condition


class Point:
    """A value for each dimension, by name. Calling it evaluates a size, a condition, or a tuple of them.

    A value may itself be a size, and a dimension that has none stays as it is.
    """

    def __init__(self, values: Mapping[str, Int]) -> None:
        self.values = values
        self._known: dict[Size | _Atom, Int] = {}

    def __call__(self, x: Any) -> Any:
        if type(x) is int:
            return x
        if isinstance(x, Size):
            if (value := self._known.get(x)) is None:
                value = 0
                for monomial, product in x._terms.items():
                    for atom in monomial:
                        product *= self._known[atom] if atom in self._known else self._of_atom(atom)
                    value += product
                self._known[x] = value
            return value
        if isinstance(x, Condition):
            return equal(self(x.slack), 0) if x.is_equality else self(x.slack) >= 0
        if isinstance(x, tuple | list):
            # A run at a new size waits for this, and most entries are fixed.
            return tuple([each if type(each) is int else self(each) for each in x])
        return x

    def _of_atom(self, atom: _Atom) -> Int:
        dim = self.values.get(atom.dim.name, atom.dim) if atom.kind == "dim" else None
        value = _applied(atom.kind, self(atom.operands), atom.dim, dim)
        self._known[atom] = value
        return value


def _applied(kind: str, operands: tuple[Int, ...], dim: Dim, value: Any) -> Int:
    if kind == "dim":
        return value // dim.multiple_of
    if kind == "bit_length":
        return bit_length(*operands)
    a, b = operands
    return a // b if kind == "//" else minimum(a, b) if kind == "min" else maximum(a, b)


def _rebuilt(terms: list[tuple[list[Any], int]]) -> Int:
    products = ([factor, *(_applied(k, x, dim, dim) for k, x, dim in atoms)] for atoms, factor in terms)
    return sum(math.prod(each) for each in products)


def is_fixed(x: Any) -> bool:
    """Of a size, or of tuples of them."""
    return all(map(is_fixed, x)) if isinstance(x, tuple | list) else not isinstance(x, Size)


def dims_of(x: Any) -> tuple[Dim, ...]:
    """Those in a size, a condition, or tuples of them."""
    if isinstance(x, tuple | list):
        return tuple(dict.fromkeys(dim for each in x for dim in dims_of(each)))
    return x._dims if isinstance(x, Size) else x.slack._dims if isinstance(x, Condition) else ()


def usual(x: Any) -> Any:
    """A size, a condition, or a tuple of them, at the usual sizes. It may decide only what is faster."""
    if isinstance(x, Condition):
        return x.slack._usual == 0 if x.is_equality else x.slack._usual >= 0
    return x._usual if isinstance(x, Size) else tuple(map(usual, x)) if isinstance(x, tuple | list) else x


@functools.lru_cache(1 << 14)
def _at_usual_sizes(x: Size) -> int:
    return Point({dim.name: dim.usual for dim in x._dims})(x)


def equal(a: Int, b: Int) -> Truth:
    difference = a - b
    if not isinstance(difference, Size):
        return difference == 0
    sign = 1 if difference._terms[_leading(difference)] > 0 else -1
    return Condition(Size(terms_of(difference * sign)), is_equality=True)


def known(condition: Truth) -> bool:
    """Whether it can be proved for all sizes."""
    if not isinstance(condition, Condition):
        return bool(condition)
    return _least(condition.slack) >= 0 and (not condition.is_equality or _least(-condition.slack) >= 0)


def possible(condition: Truth) -> bool:
    """False only if it can be proved to fail for all sizes."""
    if not isinstance(condition, Condition):
        return bool(condition)
    slack, constant = condition.slack, constant_of(condition.slack)
    if condition.is_equality and (_least(slack) > 0 or constant % divisor(slack - constant)):
        return False
    return _least(-slack) <= 0


def bounds(x: Int) -> tuple[int, int]:
    """No size lies outside them, though they need not be reached."""
    return (_least(x), -_least(-x)) if isinstance(x, Size) else (x, x)


def minimum(a: Int, b: Int) -> Int:
    a, b = _plain(a), _plain(b)
    return a if known(a <= b) else b if known(b <= a) else _extreme(min, a, b)


def maximum(a: Int, b: Int) -> Int:
    a, b = _plain(a), _plain(b)
    if known(a >= b) or known(b >= a):
        return a if known(a >= b) else b
    a, b = (a, b) if isinstance(a, Size) else (b, a)
    return _extreme(max, a if isinstance(b, Size) else _unclamped(a, b), b)


def _unclamped(x: Int, floor: int) -> Int:
    """A size that is `x` wherever either is above `floor`. A stack of windows would otherwise nest maxima."""
    constant = constant_of(x)
    match list(terms_of(x - constant).items()):
        case [((atom,), factor)] if factor > 0 and atom.kind in ("max", "//"):
            (inner, number), own = atom.operands, (floor - constant) // factor
            if isinstance(number, int) and atom.kind == "//":
                return factor * (_unclamped(inner, own * number + number - 1) // number) + constant
            if isinstance(number, int) and number <= own:
                return factor * _unclamped(inner, own) + constant
    return x


def bit_length(x: Int) -> Int:
    """A negative size has no bits."""
    low, high = (max(bound, 0).bit_length() for bound in bounds(x))
    return _of_atom("bit_length", (x,), low, high)


def _extreme(function: Any, a: Int, b: Int) -> Int:
    low, high = map(function, bounds(a), bounds(b))
    # A common factor stays outside, where it shows alignment.
    if (common := math.gcd(divisor(a), divisor(b))) > 1:
        return common * (minimum if function is min else maximum)(a // common, b // common)
    operands = sorted((a, b), key=lambda x: (not isinstance(x, Size), str(x)))
    return _of_atom(function.__name__, tuple(operands), low, high)


def divisor(x: Int) -> int:
    """The greatest number that is known to divide it. For 0, that is 0."""
    return math.gcd(*x._terms.values()) if isinstance(x, Size) else abs(x)


def constant_of(x: Int) -> int:
    """The term that does not change."""
    return x._terms.get((), 0) if isinstance(x, Size) else x


def quotient(a: Int, b: Int) -> Int | None:
    """The q for which a == q * b, if there is one."""
    if not isinstance(b, Size):
        return a // b if b and divisor(a) % b == 0 else None
    whole, rest = long_division(a, b)
    return whole if rest == 0 else None


def is_bounded(dim: Dim) -> bool:
    return dim.greatest != UNBOUNDED // dim.multiple_of * dim.multiple_of


def greatest(x: Int) -> int:
    return bounds(x)[1]


def require_one_range_each(dims: Iterable[Dim]) -> None:
    by_name: dict[str, Dim] = {}
    for dim in dims:
        if (first := by_name.setdefault(dim.name, dim)) != dim:
            raise Error(
                f'dimension "{dim.name}" is both {first._declaration} and {dim._declaration}; '
                "give it one range"
            )


def rank(monomial: Monomial) -> tuple[Any, ...]:
    return len(monomial), [atom.key for atom in reversed(monomial)]


def _leading(x: Size) -> Monomial:
    return max(x._terms, key=rank)


@functools.lru_cache(1 << 14)
def long_division(a: Int, b: Size) -> tuple[Int, Int]:
    """(q, r) with a == q * b + r, where b's leading term divides none of r's."""
    lead = _leading(b)
    whole: Int = 0
    rest: Int = 0
    while isinstance(a, Size):
        first = _leading(a)
        left, factor = _without(first, lead), a._terms[first]
        if left is None or factor % b._terms[lead]:
            rest, a = rest + Size({first: factor}), a - Size({first: factor})
        else:
            step = from_terms({left: factor // b._terms[lead]})
            whole, a = whole + step, a - step * b
    return whole, rest + a


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    left = list(monomial)
    for atom in factors:
        if atom not in left:
            return None
        left.remove(atom)
    return tuple(left)


@functools.lru_cache(1 << 16)
def _least(x: Int) -> int:
    """A lower bound. Where terms may cancel, the outermost atom gives way to its own bounds."""
    if not isinstance(x, Size):
        return x
    plain, signs = 0, set()
    for monomial, factor in x._terms.items():
        low = high = factor
        for atom in monomial:
            corners = low * atom.low, low * atom.high, high * atom.low, high * atom.high
            low, high = min(corners), max(corners)
            signs.add(factor > 0)
        plain += low
    atoms = x._atoms()
    if len(signs) <= 1 or len(atoms) > _MOST_ATOMS_RELATED:
        return plain
    atom = max(atoms, key=_KEY)
    scale = from_terms({rest: f for m, f in x._terms.items() if (rest := _without(m, (atom,))) is not None})
    return max([plain, *_least_without(atom, scale, x - scale * Size({(atom,): 1}))])


# The search takes exponential time.
_MOST_ATOMS_RELATED = 8


def _least_without(atom: _Atom, scale: Int, rest: Int) -> Iterator[int]:
    """Lower bounds of scale * atom + rest."""
    sign = 1 if _least(scale) >= 0 else -1 if _least(-scale) >= 0 else 0
    ends = {1: [atom.low], -1: [atom.high], 0: [atom.low, atom.high]}[sign]
    yield min(_least(scale * end + rest) for end in ends)
    if atom.kind in ("min", "max"):
        cases = [_least(scale * operand + rest) for operand in atom.operands]
        yield max(cases) if sign == (1 if atom.kind == "max" else -1) else min(cases)
    elif atom.kind == "//" and sign:
        a, b = atom.operands
        # b * atom is from a - b + 1 to a.
        end = a if sign < 0 else a - b + 1
        if isinstance(b, int):
            yield -(-_least(scale * end + rest * b) // b)
        elif (times := quotient(scale, b)) is not None:
            yield _least(times * end + rest)
