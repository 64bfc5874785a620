"""What a model may ask of the compiler. docs/limits.md lists these, and a test keeps the two in step."""

from dataclasses import dataclass

from stridewise.errors import Error


@dataclass(frozen=True)
class Limit:
    name: str
    most: int
    advice: str

    def check(self, amount: int, what: str) -> None:
        """`what` says what is being counted, with `{}` for the amount."""
        if amount > self.most:
            raise self.refusal(what.replace("{}", f"{amount:,}"))

    def refusal(self, finding: str) -> Error:
        return Error(f"{finding}, but the limit on {self.name} is {self.most:,}; {self.advice}")


@dataclass
class Budget:
    """A limit on a total over one model."""

    limit: Limit
    what: str
    spent: int = 0

    def expect(self, amount: int) -> None:
        """Refuses now what would be refused on the way."""
        self.limit.check(self.spent + amount, self.what)

    def spend(self, amount: int) -> None:
        self.expect(amount)
        self.spent += amount


_SMALLER = "use smaller shapes"
_IN_PIECES = "compile the model in pieces"
_SHORTER = "shorten it, or run the steps from outside the model"
_PRECOMPUTE = "store the value in the model instead"

RANK = Limit("rank", 32, "merge some axes")
# Far beyond any memory, and well inside 64-bit index arithmetic.
ELEMENTS = Limit("elements", (1 << 48) - 1, _SMALLER)
ARENA_BYTES = Limit("arena bytes", 1 << 60, _SMALLER)
# A back end may allow fewer.
WORKGROUPS = Limit("workgroups", (1 << 31) - 1, _SMALLER)
# Sorts and scatters count in i32, with room for padding.
POSITIONS = Limit("positions", (1 << 30) - 1, "split the axis")

NODES = Limit("nodes", 1 << 20, _IN_PIECES)
OPS = Limit("ops", 1 << 21, _IN_PIECES)
NESTING = Limit("nesting", 64, "check that no function calls itself")
STEPS = Limit("steps in a loop", 4096, _SHORTER)
ALL_STEPS = Limit("steps in a model", 1 << 15, _SHORTER)
# The host lists every launch of a run.
ROLLED_STEPS = Limit("steps in a run", 1 << 18, _SHORTER)
LIST_LENGTH = Limit("list length", 1 << 20, "check how it is computed")
SEQUENCE_LENGTH = Limit("sequence length", 1 << 16, "use fewer parts")
TREE_LEVELS = Limit("tree levels", 256, "check that it has no cycle")
DETERMINANT_ROWS = Limit("determinant rows", 128, "compute it outside the model")

FOLDED_ELEMENTS = Limit("folded elements", 1 << 28, _PRECOMPUTE)
FOLDING_WORK = Limit("folding work", 1 << 34, _PRECOMPUTE)
REPEATS = Limit("repeats", 1 << 31, "broadcast the value instead")
TABLE_LENGTH = Limit("table length", 1 << 24, _SMALLER)
TABLE_ENTRIES = Limit("table entries", 1 << 28, _SMALLER)


class Budgets:
    """What one graph has used so far."""

    def __init__(self) -> None:
        self.nodes = Budget(
            NODES, "with functions inlined and loops unrolled, the model has {} nodes or more"
        )
        self.ops = Budget(OPS, "the graph has {} ops or more")
        self.steps = Budget(ALL_STEPS, "the model's loops unroll to {} steps or more")
        self.tables = Budget(
            TABLE_ENTRIES, "the model's tables of indices and weights need {} entries or more"
        )
