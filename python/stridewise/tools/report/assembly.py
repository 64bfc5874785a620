"""Reads one kernel's AMDGPU assembly, from any compiler: its resources, and its main loop."""

import collections
import re
from collections.abc import Mapping
from dataclasses import dataclass

from stridewise.support.graphs import reachable
from stridewise.targets.target import SIMDS_PER_UNIT, Target

# An instruction is of the first kind that matches the start of its name.
KINDS = {
    "matrix": r"v_(mfma|wmma)",
    "vector": r"v_",
    "load to LDS": r"(global|buffer)_load\w*_lds",
    "global load": r"(global|buffer|flat)_load",
    "global store": r"(global|buffer|flat)_(store|atomic)",
    "scratch": r"scratch_",
    "LDS read": r"ds_(read|load)",
    "LDS write": r"ds_(write|store)",
    "shuffle": r"ds_",
    "barrier": r"s_barrier(?!_signal)",
    "wait": r"s_(wait|nop|delay)",
    "scalar": r"",
}
_LABEL = r"\.LBB\d+_\d+"
_NEVER_FALLS_THROUGH = ("s_branch", "s_setpc", "s_endpgm")
_WHOLE_WAVE_BRANCHES = ("s_cbranch_scc", "s_cbranch_vcc")


@dataclass(frozen=True)
class Resources:
    threads: int
    # With the accumulation registers, where they share the file.
    vector_registers: int
    scalar_registers: int
    lds_bytes: int
    scratch_bytes: int
    spills: int

    def occupancy(self, target: Target) -> int:
        """How many waves one SIMD can hold."""
        capacity = target.capacity
        assert capacity
        allocated = -(-max(self.vector_registers, 1) // capacity.granule) * capacity.granule
        workgroups = capacity.shared_bytes // max(self.lds_bytes, 1)
        return min(
            capacity.waves,
            capacity.vector_registers // allocated,
            capacity.scalar_registers // max(self.scalar_registers, 1),
            -(-workgroups * -(-self.threads // target.wave_size) // SIMDS_PER_UNIT),
        )


def read_resources(assembly: str) -> Resources:
    fields = {name: int(value) for name, value in re.findall(r"\.(\w+): +(\d+)$", assembly, re.MULTILINE)}
    return Resources(
        threads=fields["max_flat_workgroup_size"],
        vector_registers=fields["vgpr_count"],
        scalar_registers=fields["sgpr_count"],
        lds_bytes=fields["group_segment_fixed_size"],
        scratch_bytes=fields["private_segment_fixed_size"],
        spills=fields["vgpr_spill_count"] + fields["sgpr_spill_count"],
    )


def instructions(assembly: str) -> collections.Counter[str]:
    return collections.Counter(name for block in _control_flow(assembly)[0] for name in block)


def main_loop(assembly: str) -> collections.Counter[str]:
    """How often each instruction appears in the longest loop.

    A loop nested in it counts once, and a rare path that LLVM has moved out of line does not count.
    """
    blocks, successors = _control_flow(assembly)
    usual = {block: _usual_successors(block, blocks[block], successors) for block in successors}
    successors = {block: usual[block] for block in {0} | _reached(0, usual)}
    predecessors = collections.defaultdict(set)
    for block, targets in successors.items():
        for target in targets:
            predecessors[target].add(block)
    jumped_back_to = {
        target for block, targets in successors.items() for target in targets if target <= block
    }
    loops = (_reached(start, successors) & _reached(start, predecessors) for start in sorted(jumped_back_to))
    bodies = ([name for block in sorted(loop) for name in blocks[block]] for loop in loops)
    return max(map(collections.Counter, bodies), key=collections.Counter.total, default=collections.Counter())


def by_kind(counts: Mapping[str, int]) -> dict[str, dict[str, int]]:
    """In the order of KINDS, leaving out those that are absent."""
    kinds: dict[str, dict[str, int]] = {kind: {} for kind in KINDS}
    for name, count in counts.items():
        kinds[next(kind for kind, start in KINDS.items() if re.match(start, name))][name] = count
    return {kind: names for kind, names in kinds.items() if names}


def access_bytes(name: str) -> int:
    """What a load, store or shuffle moves for each lane."""
    if words := re.search(r"dword(?:x(\d))?", name):
        return 4 * int(words[1] or 1)
    if bits := re.search(r"_[bui](\d+)", name):
        return int(bits[1]) // 8 * (2 if re.search(r"(read|write)2|2addr", name) else 1)
    return 1 if "byte" in name else 2 if "short" in name else 4


def _control_flow(assembly: str) -> tuple[list[list[str]], dict[int, set[int]]]:
    """Each basic block's instructions, and the blocks that can follow it."""
    blocks: list[list[str]] = [[]]
    labels, jumps, ends = {}, [], set()
    for line in assembly.splitlines():
        if label := re.match(rf"({_LABEL}):", line):
            if blocks[-1]:
                blocks.append([])
            labels[label[1]] = len(blocks) - 1
        elif instruction := re.match(r"\s+([a-z]+_\w+)(?:\s|$)", line):
            name, block = instruction[1], len(blocks) - 1
            # Only a modifier says that a buffer load goes straight to LDS.
            blocks[block].append(name + "_lds" * line.rstrip().endswith(" lds"))
            # A far jump names its label in the additions before it.
            jumps += [(block, target) for target in re.findall(_LABEL, line)]
            if name.startswith(_NEVER_FALLS_THROUGH):
                ends.add(block)
            if name.startswith(("s_cbranch", *_NEVER_FALLS_THROUGH)):
                blocks.append([])
    last = len(blocks) - 1
    successors = {n: set() if n in ends or n == last else {n + 1} for n in range(len(blocks))}
    for block, target in jumps:
        successors[block].add(labels[target])
    return blocks, successors


def _usual_successors(block: int, names: list[str], successors: Mapping[int, set[int]]) -> set[int]:
    """Without a whole wave's forward branch to code that comes back to the next block."""
    following = block + 1
    if not names or not names[-1].startswith(_WHOLE_WAVE_BRANCHES):
        return successors[block]
    stays_in_loop = block in _reached(following, successors)

    def is_detour(target: int) -> bool:
        onward = _reached(target, successors)
        return target > following and following in onward and (stays_in_loop or block not in onward)

    return {target for target in successors[block] if not is_detour(target)}


def _reached(start: int, edges: Mapping[int, set[int]]) -> set[int]:
    """It holds `start` only if a path leads back there."""
    return set(reachable(edges[start], edges.__getitem__))
