"""Accumulates the text of the host's LLVM module, in the form that native/simulator.h declares."""

import enum
import itertools

from stridewise.simulator.ir_text import Value, stored_bytes

LANE = Value("ptr", "%sw.lane")
LANE_IN_WAVE = Value("i32", "%sw.lane_in_wave")
WORKITEM_ID = Value("ptr", "%sw.workitem")
WORKGROUP_ID = Value("ptr", "%sw.workgroup")

_EXCHANGE = Value("ptr", "%sw.exchange")
# These mirror Exchange in native/simulator.h and the pointers of native/memory.c.
_EXCHANGE_ROW_BYTES = 64 * 64
_EXCHANGE_RESULT_ROW = 3
_OFFSET_BITS = 48


class Space(enum.IntEnum):
    ARGUMENT = 0
    CONSTANT = 1
    LDS = 2
    PRIVATE = 3


class Mode(enum.Enum):
    FAST = enum.auto()
    CHECKED = enum.auto()
    # Notes where every load and store points.
    TRACED = enum.auto()


class HostModule:
    def __init__(self, chip: str, wave_size: int, mode: Mode) -> None:
        self.chip = chip
        self.wave_size = wave_size
        self.mode = mode
        self._globals: list[str] = []
        self._declarations: dict[str, str] = {}
        self._regions: list[str] = []
        self._prologue: dict[str, str] = {}
        self._body: list[str] = []
        self._site_count = 0
        self._access_count = 0
        self._numbers = itertools.count()

    def add_global(self, definition: str) -> None:
        self._globals.append(definition)

    def add_region(self, space: Space, size: int, name: str, base: str = "null") -> str:
        """Describes an allocation to the runtime, and returns the kernel's pointer to it."""
        fields = f"ptr {base}, i64 {size}, ptr {self._string(name)}, i32 {space.value}, i32 0"
        self._regions.append(f"%sw.Region {{{fields}}}")
        pointer = (len(self._regions) << _OFFSET_BITS) + (1 << (_OFFSET_BITS - 1))
        return f"inttoptr (i64 {pointer} to ptr)"

    def scalar_argument(self, index: int) -> str:
        """The launch gives it as the address of that argument's region."""
        self._declare("i64", "sw_scalar_argument", "ptr", "i64")
        return self._hoist(f"call i64 @sw_scalar_argument({LANE}, i64 {index})").name

    def append(self, line: str) -> None:
        self._body.append(line)

    def compute(self, type: str, instruction: str) -> Value:
        value = Value(type, f"%sw.{next(self._numbers)}")
        self.append(f"{value.name} = {instruction}")
        return value

    def cast(self, opcode: str, value: Value, type: str) -> Value:
        return value if value.type == type else self.compute(type, f"{opcode} {value} to {type}")

    def call(self, type: str, function: str, *arguments: Value | int) -> Value:
        """Calls the runtime. An integer is passed as an i64."""
        values = [Value("i64", str(each)) if isinstance(each, int) else each for each in arguments]
        self._declare(type, function, *(value.type for value in values))
        instruction = f"call {type} @{function}({', '.join(map(str, values))})"
        if type != "void":
            return self.compute(type, instruction)
        self.append(instruction)
        return Value("void", "")

    def temporary(self, type: str) -> Value:
        """A slot on the host's stack, shared by all values of this type."""
        return self._hoist(f"alloca {type}")

    def note_access(self, pointer: Value, size: int, *, writes: bool) -> None:
        if self.mode is Mode.TRACED:
            self.call("void", "sw_note_access", LANE, pointer, size, int(writes), self._access_count)
            self._access_count += 1

    def meet(self, operation: str, resolver: str | None, *operands: Value) -> None:
        """Waits for the wave, whose operands go to `resolver`, or without one for the workgroup."""
        for row, operand in enumerate(operands):
            self.append(f"store {operand}, {self._exchange_slot(row, operand.type)}, align 4")
        if resolver:
            self._declare("void", resolver, "ptr")
        self._site_count += 1
        site, name = f"@sw.site{self._site_count}", self._string(f"{operation} (site {self._site_count})")
        function = f"@{resolver}" if resolver else "null"
        self.add_global(f"{site} = private constant {{ptr, ptr}} {{ptr {function}, ptr {name}}}")
        self.call("void", "sw_meet", LANE, Value("ptr", site))

    def result_of_meeting(self, type: str) -> Value:
        return self.compute(type, f"load {type}, {self._exchange_slot(_EXCHANGE_RESULT_ROW, type)}, align 4")

    def __str__(self) -> str:
        regions = f"[{len(self._regions)} x %sw.Region] [{', '.join(self._regions)}]"
        parameters = ", ".join(map(str, (LANE, _EXCHANGE, LANE_IN_WAVE, WORKITEM_ID, WORKGROUP_ID)))
        return "\n".join(
            [
                "%sw.Region = type {ptr, i64, ptr, i32, i32}",
                *self._globals,
                *self._declarations.values(),
                f"@sw_regions = hidden constant {regions}",
                f"@sw_region_count = hidden constant i32 {len(self._regions)}",
                f"@sw_wave_size = hidden constant i32 {self.wave_size}",
                f"@sw_has_sites = hidden constant i8 {int(self._site_count > 0)}",
                f"@sw_access_count = constant i32 {self._access_count}",
                f"define hidden void @sw_kernel({parameters}) nounwind {{",
                "sw.prologue:",
                *(f"{name} = {instruction}" for instruction, name in self._prologue.items()),
                "br label %sw.entry",
                *self._body,
                "}",
            ]
        )

    def _declare(self, type: str, function: str, *parameter_types: str) -> None:
        self._declarations[function] = f"declare hidden {type} @{function}({', '.join(parameter_types)})"

    def _hoist(self, instruction: str) -> Value:
        return Value("ptr", self._prologue.setdefault(instruction, f"%sw.hoisted{len(self._prologue)}"))

    def _exchange_slot(self, row: int, type: str) -> Value:
        column = self._hoist(f"getelementptr [{stored_bytes(type)} x i8], {_EXCHANGE}, {LANE_IN_WAVE}")
        return self.compute("ptr", f"getelementptr i8, {column}, i64 {row * _EXCHANGE_ROW_BYTES}")

    def _string(self, text: str) -> str:
        name, content = f"@sw.text{next(self._numbers)}", text.encode() + b"\0"
        escaped = "".join(f"\\{byte:02x}" for byte in content)
        self.add_global(f'{name} = private constant [{len(content)} x i8] c"{escaped}"')
        return name
