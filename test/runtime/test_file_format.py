import dataclasses
import json
import os
import pickle
import random
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest

from runtime import plans
from stridewise.errors import Error
from stridewise.runtime.program import Program, load

# Written by the first release from `plans.views()`. Never regenerate it: it stands for users' files.
VERSION_1 = Path(__file__).with_name("version-1.swx")


def check(program):
    x = plans.sample()
    np.testing.assert_equal(program.run({"x": x}, device="sim"), plans.expected_views(x))


def with_header(edit, content=None):
    """A file, by default the fixture, with its header edited. It is built from docs/file-format.md alone."""
    content = content or VERSION_1.read_bytes()
    (header_bytes,) = struct.unpack_from("<Q", content, 24)
    header, body = json.loads(content[32 : 32 + header_bytes]), content[(32 + header_bytes + 255) & ~255 :]
    edit(header)
    text = json.dumps(header).encode()
    rest = text + bytes(-(32 + len(text)) % 256) + body
    checked = struct.pack("<QQ", 32 + len(rest), len(text)) + rest
    return content[:12] + struct.pack("<I", zlib.crc32(checked)) + checked


@pytest.fixture
def load_bytes(tmp_path):
    def write_and_load(content):
        path = tmp_path / "model.swx"
        path.unlink(missing_ok=True)
        path.write_bytes(content)
        return load(path)

    return write_and_load


def test_a_file_of_version_1_loads_and_runs():
    check(load(VERSION_1))


@pytest.mark.parametrize(
    "plan", [plans.views, lambda: plans.identity(plans.spec((2, 0), (-1, 0), "bf16"), "sm_90")]
)
def test_saving_keeps_everything(tmp_path, plan):
    original = Program(plan())
    original.save(tmp_path / 'a "模型".swx')
    loaded = load(str(tmp_path / 'a "模型".swx'))
    for field in dataclasses.fields(original._plan):
        np.testing.assert_equal(getattr(loaded._plan, field.name), getattr(original._plan, field.name))
    assert str(loaded) == str(original)


def test_a_program_may_be_saved_over_its_own_file(tmp_path):
    path = tmp_path / "model.swx"
    Program(plans.views()).save(path)
    program = load(path)
    program.save(path)
    Program(plans.identity(plans.SQUARE)).save(path)
    check(program)


def test_a_program_that_has_run_pickles():
    program = load(VERSION_1)
    check(program)
    check(pickle.loads(pickle.dumps(program)))


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "model.swx"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(Error, match=r"cannot write .*model\.swx.*No space"):
        load(VERSION_1).save(path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("model.swx", "old")]


def test_bad_paths_are_errors(tmp_path):
    for path in (tmp_path / "absent" / "model.swx", tmp_path, None):
        with pytest.raises(Error, match=r"cannot read|not the path"):
            load(path)
        with pytest.raises(Error, match=r"cannot write|not the path"):
            load(VERSION_1).save(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "not a Stridewise program"),
        (lambda content: b"<html>" + content, "not a Stridewise program"),
        (lambda content: content[:20], "damaged: it is truncated"),
        (lambda content: content[:-1], "damaged: it has .* bytes"),
        (lambda content: content[:-1] + b"?", "damaged: its checksum"),
        (lambda content: content[:8] + b"\2" + content[9:], "newer Stridewise, with format version 2"),
    ],
)
def test_a_bad_file_is_refused_by_name(load_bytes, damage, message):
    with pytest.raises(Error, match=rf"model\.swx.*{message}"):
        load_bytes(damage(VERSION_1.read_bytes()))


def test_every_flipped_bit_is_noticed(load_bytes):
    content, chance = VERSION_1.read_bytes(), random.Random(0)
    for position in [*range(32), *chance.sample(range(len(content)), 200)]:
        damaged = bytearray(content)
        damaged[position] ^= 1 << chance.randrange(8)
        with pytest.raises(Error):
            load_bytes(damaged)


def test_later_releases_may_add_keys_and_sections(load_bytes):
    def extend(header):
        header["tuning"] = header["launches"][0]["hint"] = {"any": "thing"}
        header["sections"]["notes"] = {"offset": 0, "nbytes": 0}

    check(load_bytes(with_header(extend)))


def write_everywhere(launches):
    for launch in launches:
        for argument in launch["arguments"]:
            argument["written"] = True


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda header: header["requires"].append("clusters"), r"newer Stridewise.*\(clusters\)"),
        (lambda header: header.pop("launches"), "header is invalid"),
        (lambda header: header.update(target="x86"), "not a target"),
        (lambda header: header.update(arena_bytes="512"), "not of type int"),
        (lambda header: header.update(arena_bytes=511), "arena buffer 256 is out of bounds"),
        (lambda header: header.update(result_bytes=[]), "result buffer 0 is out of bounds"),
        (lambda header: header["inputs"][0].update(strides=[1]), "do not suit"),
        (lambda header: header["outputs"][1].update(offset=5), '"right" lies outside'),
        (lambda header: write_everywhere(header["launches"]), "writes to the constants"),
        (lambda header: header["sections"]["constants"].update(nbytes=513), "ends after the file"),
    ],
)
def test_a_header_is_checked_even_if_its_checksum_is_right(load_bytes, edit, message):
    with pytest.raises(Error, match=message):
        load_bytes(with_header(edit))
