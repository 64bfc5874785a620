"""Our linker gives AMD's loader the very bytes that LLD would."""

import ctypes
import platform

import llvmlite.binding as llvm
import pytest

import stridewise as sw
from stridewise.support import elf, linker, llvm_modules, zig
from stridewise.support.shared_library import ALLOCATE

AMD = "amdgcn-amd-amdhsa", "gfx942"
FILL = "define amdgpu_kernel void @{}(ptr addrspace(1) %y) {{ store i32 7, ptr addrspace(1) %y ret void }}"
LOOK_UP = """
@table = {} addrspace(4) {} [3 x i32] [i32 5, i32 7, i32 11]
define amdgpu_kernel void @look_up(ptr addrspace(1) %y, i32 %n) {{
  %at = getelementptr i32, ptr addrspace(4) @table, i32 %n
  %value = load i32, ptr addrspace(4) %at
  store i32 %value, ptr addrspace(1) %y
  ret void
}}
"""


def compiled(text, triple=AMD[0], cpu=AMD[1]):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, reloc="pic", codemodel="small")
    header = f'target datalayout = "{machine.target_data}"\ntarget triple = "{triple}"\n'
    return machine.emit_object(llvm_modules.parse(header + text))


def loaded(image):
    """All but the sections that only tools read, and the header's account of them."""
    header, sections = elf.parse(image)
    kept = [each for each in sections if each.flags & ALLOCATE and each.type != elf.SHT_NOBITS]
    end = max(each.offset + each.size for each in kept)
    return header._replace(table_offset=0, section_count=0, names_index=0), image[
        elf.HEADER_FORMAT.size : end
    ]


def assert_links_as_lld(objects, link=linker.link):
    image = link(objects)
    assert loaded(image) == loaded(zig.build(["ld.lld", "-shared", "--no-undefined"], objects))
    return image


@pytest.mark.parametrize("chip", ["gfx906", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201"])
def test_a_program_links_as_with_lld(chip, monkeypatch):
    linked = []
    monkeypatch.setattr(linker, "link", lambda x: linked.append(len(x)) or assert_links_as_lld(x))
    g = sw.Graph()
    x = g.input("x", (32, 32), "f32")
    g.output("y", g.softmax(x @ x, axis=0))
    sw.compile(g, target=chip)
    assert linked == [2]


@pytest.mark.parametrize("count", [1, 2, 7, 60])
def test_the_tables_of_symbols_grow_as_llds_do(count):
    assert_links_as_lld([compiled(FILL.format(f"kernel_{n}")) for n in range(count)])


def test_a_program_with_no_kernels_has_no_empty_segment():
    assert_links_as_lld([compiled("")])


def test_a_kernel_finds_its_constants():
    assert_links_as_lld([compiled(FILL.format("fill")), compiled(LOOK_UP.format("internal", "constant"))])


def test_the_hosts_loader_takes_a_library_too(tmp_path):
    triple = f"{platform.machine()}-unknown-linux-gnu"
    objects = [compiled(f"define i32 @give_{n}() nounwind {{ ret i32 {n} }}", triple, "") for n in range(9)]
    (tmp_path / "give.so").write_bytes(linker.link(objects))
    library = ctypes.CDLL(tmp_path / "give.so")
    assert [library[f"give_{n}"]() for n in range(9)] == list(range(9))


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        ([FILL.format("fill")] * 2, 'defines "fill" twice'),
        ([LOOK_UP.format("internal", "global")], "has variables of its own"),
        (
            ["declare void @sinf() define amdgpu_kernel void @k() { call void @sinf() ret void }"],
            'needs "sinf", which it does not define',
        ),
    ],
)
def test_what_it_cannot_link_is_refused(texts, cause):
    with pytest.raises(sw.Error, match=cause):
        linker.link(list(map(compiled, texts)))
