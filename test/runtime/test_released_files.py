"""Files that a release wrote, one for each feature of the format. Never regenerate them."""

import dataclasses
import json
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import stridewise as sw
from helpers import decoders
from hip_double.harness import under_double
from runtime.cuda_gpu import needs_cuda
from stridewise.runtime import bundle, devices
from stridewise.support import size_text
from stridewise.support.sizes import Point

FOLDER = Path(__file__).parent


def parts(file):
    """The header and the sections, read by docs/file-format.md alone."""
    content = file if isinstance(file, bytes) else file.read_bytes()
    (header_bytes,) = struct.unpack_from("<Q", content, 24)
    header, body = json.loads(content[32 : 32 + header_bytes]), content[(32 + header_bytes + 255) & ~255 :]
    sections = {name: body[at["offset"] :][: at["nbytes"]] for name, at in header.pop("sections").items()}
    return header, sections


def assert_keeps(new, old, dims):
    """Later releases may add keys, and spell an expression in another way."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_keeps(new[key], value, dims)
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_keeps(*pair, dims)
    elif new != old:
        assert dims and isinstance(old, str), (new, old)
        parse = size_text.parse_condition if "=" in old else size_text.parse_size
        assert new in (parsed := parse(old, dims), str(parsed))


@pytest.fixture
def hopper():
    if (chip := devices.detect_target("cuda")) != "sm_90":
        pytest.skip(f"needs an sm_90 GPU, not {chip}")


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.swx")), ids=lambda path: path.stem)
def test_loading_and_saving_loses_nothing(path, tmp_path):
    (program := sw.load(path)).save(tmp_path / "again.swx")
    dims = program.dims
    for new, old in zip(parts(tmp_path / "again.swx"), parts(path)):
        assert_keeps(new, old, dims)


GENERATORS = "generator", "generator-choosing"


def test_every_feature_has_a_file():
    files = [*FOLDER.glob("*.swx"), *map(decoders.released, GENERATORS)]
    required = {feature for file in files for feature in parts(file)[0]["requires"]}
    assert required == bundle.KNOWN_FEATURES


@pytest.mark.parametrize("name", GENERATORS)
def test_a_generator_runs_and_loses_nothing(tmp_path, name):
    (tmp_path / "old.swx").write_bytes(decoders.released(name))
    model = sw.Generator(tmp_path / "old.swx", device="sim:check")
    assert (model.max_length, model.stop) == (32, (1,))
    assert list(model.generate([5, 9, 30], max_new_tokens=4)) == decoders.greedy([5, 9, 30], 4)
    assert list(model.generate([5], max_new_tokens=2, temperature=9, top_k=1)) == decoders.greedy([5], 2)
    model.save(tmp_path / "new.swx")
    for new, old in zip(parts(tmp_path / "new.swx"), parts(tmp_path / "old.swx")):
        assert_keeps(new, old, {dim.name: dim for dim in model._decoder.prefill.plan.dims})


def test_narrow_types_run():
    """y = x * table[i], with a packed 4-bit table of -8 to 7."""
    x = np.linspace(-4, 3.5, 16).astype(ml_dtypes.float8_e4m3fn)
    i = np.random.default_rng(0).permutation(16).astype(np.int32)
    y = sw.load(FOLDER / "narrow-types.swx").run({"x": x, "i": i}, device="sim:check")["y"]
    want = (x.astype(np.float32) * (i - 8)).astype(ml_dtypes.float8_e5m2)
    assert y.dtype == want.dtype
    np.testing.assert_array_equal(y.astype(np.float32), want.astype(np.float32))


def test_checks_run():
    """y = [10, 20, 30][i] / n, in integers."""
    program = sw.load(FOLDER / "checks.swx")
    with pytest.raises(sw.Error, match=r'^node "lookup" \(Gather\): index -4 is out of range .* size 3;'):
        program.run({"i": [0, -4], "n": [1, 1]}, device="sim:check")
    with pytest.raises(sw.Error, match=r'^node "divide" \(Div\): an integer is divided by zero$'):
        program.run({"i": [0, 1], "n": [0, 1]}, device="sim:check")
    np.testing.assert_array_equal(program.run({"i": [0, -1], "n": [2, 3]}, device="sim:check")["y"], [5, 10])


@pytest.mark.parametrize("chip", ["gfx942", "gfx1100"])
@under_double
def test_several_chips_run(double, chip):
    """y = x * [0, 1, ..., 15], for gfx942, gfx1100 and sm_90."""
    double.pretend(chip=chip)
    y = sw.load(FOLDER / "several-chips.swx").run({"x": np.full(16, 3, np.float32)}, device="hip")["y"]
    np.testing.assert_array_equal(y, 3 * np.arange(16))


@pytest.mark.parametrize("steps", [0, 1, 2, 5])
def test_loops_run(steps):
    """A running sum of the rows of x, from `first`."""
    first, x = np.float32([1, 2, 3, 4]), np.arange(4 * steps, dtype=np.float32).reshape(steps, 4)
    results = sw.load(FOLDER / "loops.swx").run({"first": first, "x": x}, device="sim:check")
    np.testing.assert_array_equal(results["sums"], first + x.cumsum(0))
    np.testing.assert_array_equal(results["total"], first + x.sum(0))


def test_ranges_run():
    """It has variants, parameters to divide with, a requirement and an arena."""
    program = sw.load(FOLDER / "ranges.swx")
    for shape in (1, 2), (7, 5), (3, 24), (133, 37), (0, 5):
        x = np.random.default_rng(0).integers(-99, 99, shape, np.int32)
        y = program.run({"x": x}, device="sim:check")["y"]
        np.testing.assert_array_equal(y, (x + x[:, 1:2] * len(x)).T.cumsum()[::-1] + 1)
    with pytest.raises(sw.Error, match="needs 'the m' >= 2"):
        program.run({"x": np.zeros((3, 1), np.int32)}, device="sim:check")


def test_touched_bytes_reach_the_launch():
    """y = table[rows], for n rows of a table of 100×4."""
    (launch,) = sw.load(FOLDER / "touched-bytes.swx").launches
    assert [Point({"n": n})(launch.touched_bytes) for n in (3, 500)] == [3 * 40, 500 * 24 + 1600]


def test_tile_maps_reach_the_launch():
    (launch,) = sw.load(FOLDER / "tile-maps.swx").launches
    assert launch.tile_maps == (
        (0, 0, (1, 1024), (1024, 4096), (64, 128)),
        (1, 0, (1, 1024, 8192, 2048, 32768), (1024, 2, 4, 4, 64), (64, 2, 4, 4, 4)),
    )
    assert (launch.starts_early, launch.dynamic_shared_bytes) == (True, 197632)


@needs_cuda
def test_tile_maps_run(hopper):
    chance = np.random.default_rng(0)
    x, w = (chance.integers(-1, 2, (rows, 1024)).astype(np.float32) for rows in (4096, 2048))
    feeds = {"x": x.astype(np.float16), "w": w.astype(np.float16)}
    np.testing.assert_array_equal(sw.load(FOLDER / "tile-maps.swx").run(feeds, device="cuda")["y"], x @ w.T)


def test_a_cubin_reaches_the_plan():
    cubin = sw.load(FOLDER / "cubin.swx")._plan.cubin
    assert cubin.startswith(b"\x7fELF")
    assert cubin == parts(FOLDER / "cubin.swx")[1]["cubin"]


@needs_cuda
@pytest.mark.parametrize("left_out", ["code_object", "cubin"])
def test_a_cubin_and_its_ptx_each_run(hopper, left_out):
    plan = dataclasses.replace(sw.load(FOLDER / "cubin.swx")._plan, **{left_out: b""})
    y = sw.Program(plan).run({"x": np.full(16, 3, np.float32)}, device="cuda")["y"]
    np.testing.assert_array_equal(y, 3 * np.arange(16))
