"""Our declarations of ONNX Runtime's C interface agree with its headers, as a C++ compiler reads them."""

import ctypes
import inspect
from pathlib import Path

import pytest

import stridewise as sw
from stridewise.ort import c_api, plugin
from stridewise.support import zig

HEADERS = Path(__file__).parents[2] / "build/onnxruntime/include/onnxruntime/core/session"
pytestmark = pytest.mark.skipif(
    not HEADERS.exists(), reason="scripts/test found no micromamba or conda to get ONNX Runtime's headers"
)

# `Plain` is what a calling convention sees of a type.
PRELUDE = """
#include <stddef.h>
#include "onnxruntime_c_api.h"
template <class T, bool = __is_enum(T)> struct Plain { using type = T; };
template <class T> struct Plain<T, true> { using type = int; static_assert(sizeof(T) == sizeof(int)); };
template <class T> struct Plain<T*, false> { using type = void*; };
template <> struct Plain<OrtStatus*, false> { using type = OrtStatus*; };
template <class T> using plain = typename Plain<T>::type;
template <class T> struct Argument { using type = plain<T>; };
template <> struct Argument<OrtStatus*> { using type = void*; };
template <class R, class... A> auto seen(R (*)(A...)) -> plain<R> (*)(typename Argument<A>::type...);
template <class R, class... A> auto given(R (*)(A...)) -> plain<__remove_pointer(A...[sizeof...(A) - 1])>;
template <class R, class... A> constexpr int words(R (*)(A...)) { return ((sizeof(A) == 8) + ...); }
template <class R, class... A> constexpr int arity(R (*)(A...)) { return sizeof...(A); }
"""
C_TYPES = {
    None: "void",
    ctypes.c_bool: "bool",
    ctypes.c_char_p: "void*",
    ctypes.c_int: "int",
    ctypes.c_int64: "int64_t",
    ctypes.c_size_t: "size_t",
    ctypes.c_void_p: "void*",
    c_api.Status: "OrtStatus*",
}
STRUCTURES = [x for x in vars(c_api).values() if isinstance(x, type) and issubclass(x, ctypes.Structure)]


def require(facts):
    text = PRELUDE + "".join(f'static_assert({fact}, "{subject}");\n' for subject, fact in facts)
    flags = ["-std=c++26", "-ferror-limit=0", "-I", str(HEADERS)]
    zig.build(["cc", "-x", "c++", "-c", *flags], [text.encode()], ".cpp")


def facts_of_function(table, name, function):
    member = f"decltype({table}::{name})()"
    takes = ", ".join([*map(C_TYPES.get, function.takes), *["void*"] * bool(function.gives)])
    # The status that this one returns is no failure of its own.
    returns = "OrtStatus*" if name == "CreateStatus" else C_TYPES[function.returns]
    yield name, f"offsetof({table}, {name}) == {function.position} * sizeof(void*)"
    yield name, f"__is_same(decltype(seen({member})), {returns} (*)({takes}))"
    if function.gives:
        yield name, f"__is_same(decltype(given({member})), {C_TYPES[function.gives]})"


def facts_of_structure(structure):
    name = structure.__name__
    yield name, f"sizeof({name}) == {ctypes.sizeof(structure)}"
    for member, _ in structure._fields_:
        field = getattr(structure, member)
        yield member, f"offsetof({name}, {member}) == {field.offset}"
        yield member, f"sizeof({name}::{member}) == {field.size}"
        if member in plugin.CALLBACKS:
            yield from facts_of_callback(member, f"decltype({name}::{member})()")


def facts_of_callback(name, pointer):
    count = len(inspect.signature(getattr(plugin.Plugin, name)).parameters) - 1
    yield name, f"arity({pointer}) == {count} && words({pointer}) == {count}"


def test_every_position_type_and_number_is_the_headers():
    facts = [("VERSION", f"ORT_API_VERSION == {c_api.VERSION}")]
    numbers = {name: x for name, x in vars(c_api).items() if isinstance(x, int) and name != "VERSION"}
    facts += [(name, f"{name} == {number}") for name, number in numbers.items()]
    for table, functions in ("OrtApi", c_api.FUNCTIONS), ("OrtEpApi", c_api.EP_FUNCTIONS):
        facts += [fact for each in functions.items() for fact in facts_of_function(table, *each)]
    facts += [fact for structure in STRUCTURES for fact in facts_of_structure(structure)]
    facts += facts_of_callback("CreateEpFactories", "CreateEpApiFactoriesFn()")
    assert {*plugin.CALLBACKS, "OrtEp", "ORT_FAIL"} <= {subject for subject, _ in facts}
    require(facts)


def test_a_wrong_declaration_would_be_caught():
    right = c_api.FUNCTIONS["GetDimensionsCount"]
    wrong = [right._replace(position=62), right._replace(takes=[]), right._replace(gives=ctypes.c_int)]
    with pytest.raises(sw.Error) as refusal:
        require(fact for each in wrong for fact in facts_of_function("OrtApi", "GetDimensionsCount", each))
    assert str(refusal.value).count("static assertion failed") == len(wrong)
