"""The shared memory that a launch asks for, so that its workgroups spread over the compute units."""

import pytest

from stridewise.runtime.cuda import SharedMemory

UNITS, UNIT_BYTES, RESERVED = 132, 228 << 10, 1 << 10


@pytest.mark.parametrize("static", [0, 4, 9000, 36 << 10])
@pytest.mark.parametrize(("workgroups", "share"), [(1, 1), (132, 1), (133, 2), (396, 3), (528, 4)])
def test_a_unit_has_room_for_its_share_and_no_more(workgroups, share, static):
    asked = SharedMemory(UNITS, UNIT_BYTES, RESERVED + static).spreading(workgroups, 1024)
    assert asked >= 1024
    assert UNIT_BYTES // (asked + RESERVED + static) == share


@pytest.mark.parametrize(("workgroups", "needed"), [(0, 64), (529, 0), (10_000, 512), (200, 200 << 10)])
def test_large_launches_and_large_workgroups_ask_for_what_they_need(workgroups, needed):
    assert SharedMemory(UNITS, UNIT_BYTES, RESERVED).spreading(workgroups, needed) == needed
