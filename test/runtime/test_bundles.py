"""Files with ranged plans, and with many plans."""

import dataclasses
import pickle

import numpy as np
import pytest

import stridewise as sw
from runtime import plans
from runtime.test_file_format import with_header
from stridewise.runtime import file_format
from stridewise.runtime.bundle import Bundle, Member
from stridewise.runtime.executable import Executable
from stridewise.runtime.program import from_bytes, plan_of
from stridewise.runtime.shared_constant import SharedConstant


def check_ranged(program, rows):
    x = np.random.default_rng(rows).integers(-99, 99, (rows, 8)).astype(np.float32)
    got = program.run({"x": x}, device="sim:check")
    np.testing.assert_equal(got, {"y": plans.expected(x[-8:]), "before": x[:-8]})


def test_a_ranged_plan_keeps_everything():
    plan = plans.ranged()
    loaded = pickle.loads(pickle.dumps(sw.Program(plan)))
    for field in ("inputs", "outputs", "launches", "dims", "requirements", "arena"):
        assert getattr(plan_of(loaded), field) == getattr(plan, field)
    for rows in (8, 32, 10):
        check_ranged(loaded, rows)
    for rows, message in {6: "too few rows", 34: "too large", 66: "range 0..64", 9: "multiples of 2"}.items():
        with pytest.raises(sw.Error, match=message):
            check_ranged(loaded, rows)


def edited(edit):
    return from_bytes(with_header(edit, file_format.to_bytes(Bundle.of(plans.ranged()))), "it")


def argument(header, n):
    return header["launches"][0]["arguments"][n]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda header: header["dims"][0].update(range="9..1"), "cannot go from 9 to 1"),
        (lambda header: header["dims"][0].update(name="n"), '"the rows" has no range'),
        (lambda header: header.update(result_bytes=["2**8"]), "a size has only"),
        (lambda header: header["arena"].pop(), "arena buffer 1 is out of bounds"),
        (lambda header: header["arena"][0].update(above=[0]), "above a later one"),
        (lambda header: argument(header, 1)["buffer"].update(nbytes="'the rows'"), "constant buffer 256"),
    ],
)
def test_a_bad_ranged_header_is_refused_when_loading(edit, message):
    with pytest.raises(sw.Error, match=f"damaged.*{message}"):
        edited(edit)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda header: header.update(result_bytes=["512 - 16*'the rows'"]), "result buffer 0 is out"),
        (lambda header: header["arena"][1].update(nbytes="16*(17 - 'the rows')"), "arena buffer .* is out"),
        (lambda header: header["outputs"][1].update(offset="4*'the rows'"), '"before" lies outside'),
        (lambda header: header["outputs"][0].update(shape=["min(8, 24 - 'the rows')", 8]), "-8 is out of"),
        (lambda header: argument(header, 0).update(offset="min(256, 768 - 32*'the rows')"), "starts outside"),
    ],
)
def test_numbers_that_are_out_of_bounds_at_some_sizes_are_refused_at_those(edit, message):
    program = edited(edit)
    program.run({"x": np.zeros((16, 8), np.float32)}, device="sim:check")
    with pytest.raises(sw.Error, match=f"where the rows is 32: .*{message}"):
        check_ranged(program, 32)


def test_a_session_has_one_copy_of_each_constant():
    def member(plan, weights):
        bare = dataclasses.replace(plan, constants=np.zeros(0, np.uint8))
        return Member(bare, {256: SharedConstant(weights.view(np.uint8).copy())})

    pairs = (plans.affine(), plans.WEIGHTS), (plans.ranged(), plans.WEIGHTS), (plans.affine(), -plans.WEIGHTS)
    content = file_format.to_bytes(Bundle([member(*pair) for pair in pairs], {"any": [1]}))
    assert content.count(plans.WEIGHTS.tobytes()) == content.count(plans.add_kernel()) == 1
    bundle = file_format.from_bytes(content, "it")
    assert bundle.session == {"any": [1]}
    assert bundle.members[0].shared[256] is bundle.members[1].shared[256]
    x = plans.sample()
    for loaded, (_, weights) in zip(bundle.members, pairs, strict=True):
        executable = Executable(*loaded)
        y = executable.run({"x": x}, {}, executable.device("sim:check", None), None)["y"]
        np.testing.assert_array_equal(y, 2 * x + weights.reshape(8, 8))
    with pytest.raises(sw.Error, match=r"holds a session.*InferenceSession"):
        from_bytes(content, "it")
    with pytest.raises(sw.Error, match="constant buffer 256 is out of bounds"):
        file_format.from_bytes(file_format.to_bytes(Bundle([member(plans.affine(), x[0])], {})), "it")
