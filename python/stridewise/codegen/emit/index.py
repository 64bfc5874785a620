"""Index algebra: a constant plus integer multiples of terms, each with a known range.

Expressions simplify as they are built, so a chain of views usually ends as a plain strided offset. Constants,
factors, divisors and ranges may be changing sizes. A divisor that turns out to be zero counts as one.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, TypeVar, cast

from stridewise.support import sizes
from stridewise.support.sizes import Int, known, possible
from stridewise.support.strided import moves

F = TypeVar("F", bound=Callable[..., Any])

_RESULTS: dict[tuple[Any, ...], Any] = {}
# What `unflatten` has made of vectors: (quotient, remainder) → (divisor, whole). Once simplified, the two
# need not show that they belong together.
_WHOLES: dict[tuple["Index", "Index"], tuple[int, "Index"]] = {}


def _remembered(function: F) -> F:
    """An unrolled kernel divides the same indices again and again."""

    @functools.wraps(function)
    def remembering(*operands: Any) -> Any:
        if (key := (function, *operands)) not in _RESULTS:
            _RESULTS[key] = function(*operands)
        return _RESULTS[key]

    return cast(F, remembering)


def forget_results() -> None:
    """When a kernel is complete, since its variables hold on to its IR."""
    _RESULTS.clear()
    _WHOLES.clear()


class Term:
    """Terms are interned or unique, so they compare by identity. `key` orders them the same in every run."""

    low: Int
    high: Int
    key: int
    # Whether it differs between the elements of a vector.
    varies: bool


class Variable(Term):
    """A number known only at run time. One that varies lists what it is in each element of the vector."""

    def __init__(self, serial: int, size: Int, value: Any = None, elements: Sequence["Index"] = ()) -> None:
        self.low, self.high, self.key, self.varies = 0, size - 1, serial, bool(elements)
        self.value, self.elements = value, elements


class Derived(Term):
    """`left // right`, `left % right` or `left ^ right`, on operands that are never negative."""

    _interned: ClassVar[weakref.WeakValueDictionary[Any, "Derived"]] = weakref.WeakValueDictionary()
    OPERATORS = ("//", "%", "^")

    def __init__(self, operator: str, left: "Index", right: "Index") -> None:
        self.operator, self.left, self.right = operator, left, right
        self.key = hash((self.OPERATORS.index(operator), left, right))
        self.varies = left.varies or right.varies
        divisor = sizes.maximum(right.constant, 1)
        if operator == "//":
            self.low = sizes.bounds(left.low // divisor)[0]
            self.high = sizes.greatest_quotient(left.high, right.constant)
        elif operator == "%":
            self.low, self.high = 0, divisor - 1
        else:
            self.low, self.high = 0, (1 << max(map(sizes.greatest, (left.high, right.high))).bit_length()) - 1

    @classmethod
    def index(cls, operator: str, left: "Index", right: "Index | int") -> "Index":
        key = (operator, left, as_index(right))
        return Index({cls._interned.setdefault(key, cls(*key)): 1})


class Index:
    __slots__ = ("_range", "_terms_hash", "constant", "terms", "varies")

    def __init__(self, terms: dict[Term, Int], constant: Int = 0) -> None:
        self.terms: dict[Term, Int] = {}
        for term, factor in sorted(terms.items(), key=lambda item: item[0].key):
            if term.low == term.high:
                constant += factor * term.low
            elif factor != 0:
                self.terms[term] = factor
        self.constant: Int = constant
        self._range: tuple[Int, Int] | None = None
        self.varies: bool = any(term.varies for term in self.terms)
        self._terms_hash: int = hash(tuple([(term.key, factor) for term, factor in self.terms.items()]))

    @property
    def low(self) -> Int:
        return (self._range or self._find_range())[0]

    @property
    def high(self) -> Int:
        return (self._range or self._find_range())[1]

    def __hash__(self) -> int:
        return hash((self._terms_hash, self.constant))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.constant == other.constant and self.terms == other.terms

    def __add__(self, other: "Index | int") -> "Index":
        return linear([(self, 1), (other, 1)]) if isinstance(other, Index) else self._plus(other)

    __radd__ = __add__

    def __sub__(self, other: "Index | int") -> "Index":
        return linear([(self, 1), (other, -1)]) if isinstance(other, Index) else self._plus(-other)

    def __rsub__(self, other: int) -> "Index":
        return as_index(other) - self

    def __mul__(self, factor: int) -> "Index":
        return linear([(self, factor)])

    __rmul__ = __mul__

    @_remembered
    def __floordiv__(self, divisor: int) -> "Index":
        if not self.terms:
            return as_index(self.constant // divisor)
        quotient, rest = self._split(divisor)
        if (period := rest._period(divisor)) is not None:
            return quotient + period
        if factored := rest._factor(divisor):
            step, coarse, _ = factored
            return quotient + coarse // (divisor // step)
        inner = rest._only_term()
        if inner and inner.operator == "//":
            first = inner.right.constant
            return quotient + (inner.left + rest.constant * first) // (first * divisor)
        if inner and inner.operator == "%" and rest.constant == 0 and _divides(divisor, inner.right.constant):
            return quotient + inner.left // divisor % (inner.right.constant // divisor)
        periods, shifted = rest._shifted_up(divisor)
        return quotient + periods + Derived.index("//", shifted, divisor)

    @_remembered
    def __mod__(self, modulus: int) -> "Index":
        _, rest = self._split(modulus)
        # Factors would otherwise multiply up through nested remainders, until they overflow.
        rest = Index({term: _reduced(factor, modulus) for term, factor in rest.terms.items()}, rest.constant)
        if not rest.terms:
            return as_index(rest.constant % modulus)
        if (period := rest._period(modulus)) is not None:
            return rest - period * modulus
        if factored := rest._factor(modulus):
            step, coarse, fine = factored
            return coarse % (modulus // step) * step + fine
        for term, factor in rest.terms.items():
            if (
                isinstance(term, Derived)
                and term.operator == "%"
                and _divides(modulus, factor * term.right.constant)
            ):
                return (rest + (term.left - Index({term: 1})) * factor) % modulus
        return Derived.index("%", rest._shifted_up(modulus)[1], modulus)

    def __xor__(self, other: "Index") -> "Index":
        if not self.terms and not other.terms and sizes.is_fixed((self.constant, other.constant)):
            return as_index(self.constant ^ other.constant)
        return self if other == ZERO else Derived.index("^", self, other)

    def is_multiple_of(self, divisor: int) -> bool:
        return sizes.gcd(self.constant, *self.terms.values()) % divisor == 0

    def element(self, position: int, seen: dict[Term, "Index"] | None = None) -> "Index":
        """What this index is in one element of the vector."""
        if not self.varies:
            return self
        seen = {} if seen is None else seen
        for term in self.terms:
            if term not in seen:
                seen[term] = _element_of(term, position, seen)
        return linear([(seen[term], factor) for term, factor in self.terms.items()], self.constant)

    def _plus(self, number: Int) -> "Index":
        """Most indices differ from another in their constants alone, which needs no new sum."""
        if number == 0:
            return self
        moved = Index.__new__(Index)
        moved.terms, moved.constant, moved.varies = self.terms, self.constant + number, self.varies
        moved._range = self._range and (self._range[0] + number, self._range[1] + number)
        moved._terms_hash = self._terms_hash
        return moved

    def _split(self, divisor: int) -> tuple["Index", "Index"]:
        """(q, r) with self = q * divisor + r, where q takes each term whose factor the divisor divides."""
        whole = {term: factor // divisor for term, factor in self.terms.items() if _divides(divisor, factor)}
        rest = {term: factor for term, factor in self.terms.items() if term not in whole}
        times, left = sizes.split(self.constant, divisor)
        return Index(whole, times), Index(rest, left)

    def _period(self, divisor: Int) -> Int | None:
        """The quotient, if it is the same for every value."""
        period = sizes.usual(self.low) // max(sizes.usual(divisor), 1)
        return (
            period
            if known(self.low >= period * divisor) and known(self.high < (period + 1) * divisor)
            else None
        )

    def _shifted_up(self, divisor: Int) -> tuple[Int, "Index"]:
        """(q, r) with self = q * divisor + r, where r is never negative."""
        divisor = sizes.maximum(divisor, 1)
        periods = 0 if known(self.low >= 0) else sizes.minimum(self.low // divisor, 0)
        return periods, self - periods * divisor

    def _find_range(self) -> tuple[Int, Int]:
        low = high = self.constant
        for term, factor in self.terms.items():
            ends = factor * term.low, factor * term.high
            if not known(factor >= 0):
                ends = ends[::-1] if known(factor <= 0) else (sizes.minimum(*ends), sizes.maximum(*ends))
            low, high = low + ends[0], high + ends[1]
        self._range = low, high
        return self._range

    def _factor(self, divisor: int) -> tuple[int, "Index", "Index"] | None:
        """(step, coarse, fine) with self = step * coarse + fine, where step divides the divisor."""
        steps = {_common_factor(factor, divisor) for factor in self.terms.values()}
        steps |= {_common_factor(a, b) for a in steps for b in steps}
        for step in sorted(steps - {1}, key=lambda step: (sizes.greatest(step), hash(step)), reverse=True):
            coarse, fine = self._split(step)
            if known(fine.low >= 0) and known(fine.high < step):
                return step, coarse, fine
        return None

    def _only_term(self) -> Derived | None:
        term = next(iter(self.terms), None)
        return term if list(self.terms.values()) == [1] and isinstance(term, Derived) else None


ZERO = Index({})
Indices = tuple[Index, ...]
# Holds where every one of its indices is negative.
Mask = tuple[Index, ...]


def as_index(value: Index | int) -> Index:
    return value if isinstance(value, Index) else Index({}, value)


def linear(parts: Iterable[tuple[Index, int]], constant: int = 0) -> Index:
    terms: dict[Term, int] = {}
    for index, scale in parts:
        constant += index.constant * scale
        for term, factor in index.terms.items():
            terms[term] = terms.get(term, 0) + factor * scale
    return Index(terms, constant)


def dot(indices: Sequence[Index], strides: Sequence[int]) -> Index:
    """A strided offset, with quotients and remainders joined again wherever the strides allow."""
    parts = list(zip(indices, strides))
    while _WHOLES and (fewer := _join_one_pair(parts)):
        parts = fewer
    total = linear(parts)
    while (joined := _join_one_remainder(total)) is not None:
        total = joined
    return total


def flatten(indices: Sequence[Index], shape: Sequence[int]) -> Index:
    return dot(indices, [math.prod(shape[axis + 1 :]) * moves(size) for axis, size in enumerate(shape)])


def unflatten(flat: Index, shape: Sequence[int], order: Sequence[int] | None = None) -> Indices:
    """`order` lists axes from outermost to innermost; any left out are 0. The outermost is not wrapped."""
    indices, is_vector = [ZERO] * len(shape), flat.varies
    axes = [axis for axis in (range(len(shape)) if order is None else order) if moves(shape[axis])]
    for axis in reversed(axes):
        whole, size = flat, shape[axis]
        indices[axis], flat = (whole, ZERO) if axis == axes[0] else (whole % size, whole // size)
        if is_vector and flat.terms and sizes.is_fixed(size):
            _WHOLES[flat, indices[axis]] = size, whole
    return tuple(indices)


def within(index: Index, size: int) -> Mask:
    """0 <= index < size, less whatever the index's range already proves."""
    return tuple(_uniform(bound) for bound in (-1 - index, index - size) if possible(bound.high >= 0))


def _divides(divisor: Int, number: Int) -> bool:
    return sizes.quotient(number, divisor) is not None


def _common_factor(a: Int, b: Int) -> Int:
    """Of changing sizes, it need not be the greatest."""
    pairs = (a, b), (-a, b), (b, a)
    changing = (x for x, y in pairs if not sizes.is_fixed(x) and known(x >= 0) and _divides(x, y))
    return next(changing, sizes.gcd(a, b))


def _reduced(factor: Int, modulus: Int) -> Int:
    return abs(factor) % modulus * (1 if factor > 0 else -1) if sizes.is_fixed((factor, modulus)) else factor


def _uniform(bound: Index) -> Index:
    """Flooring keeps the sign, and removes the vector's element if the bound falls between vectors."""
    for term in bound.terms:
        if isinstance(term, Variable) and term.varies and not (coarse := bound // (term.high + 1)).varies:
            return coarse
    return bound


def _element_of(term: Term, position: int, seen: dict[Term, Index]) -> Index:
    if not term.varies:
        return Index({term: 1})
    if isinstance(term, Variable):
        return term.elements[position]
    assert isinstance(term, Derived)
    left = term.left.element(position, seen)
    if term.operator == "^":
        return left ^ term.right.element(position, seen)
    return left // term.right.constant if term.operator == "//" else left % term.right.constant


def _join_one_pair(parts: list[tuple[Index, int]]) -> list[tuple[Index, int]] | None:
    for upper, lower in itertools.permutations(range(len(parts)), 2):
        if found := _WHOLES.get((parts[upper][0], parts[lower][0])):
            (divisor, whole), stride = found, parts[lower][1]
            if parts[upper][1] == stride * divisor:
                return [*(part for n, part in enumerate(parts) if n not in (upper, lower)), (whole, stride)]
    return None


@_remembered
def _join_one_remainder(total: Index) -> Index | None:
    remainders = [term for term in total.terms if isinstance(term, Derived) and term.operator == "%"]
    for term in remainders:
        whole, modulus, factor = term.left, term.right.constant, total.terms[term]
        quotient = whole // modulus
        candidates = [(quotient, whole)]
        for other in remainders:
            if total.terms[other] == factor * modulus:
                period = other.right.constant
                candidates.append((quotient % period, whole % (modulus * period)))
        for upper, joined in candidates:
            present = all(total.terms.get(t) == f * factor * modulus for t, f in upper.terms.items())
            if upper.terms and present and term not in joined.terms:
                return total + (joined - upper * modulus - Index({term: 1})) * factor
    return None
