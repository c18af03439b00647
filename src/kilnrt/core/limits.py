"""How large and how deeply nested a model may be. docs/limits.md has the same table."""

from dataclasses import dataclass

from kilnrt.core.errors import KilnError


@dataclass(frozen=True)
class Limit:
    most: int
    what: str

    def require(self, count: int, subject: object, error: type[KilnError]) -> None:
        """Call it before any work that grows with `count`."""
        if count > self.most:
            raise self.error(subject, error)

    def error(self, subject: object, error: type[KilnError]) -> KilnError:
        return error(f"{subject!s:.200} is past kilnrt's limit of {self.most:,} {self.what}.")


NODES = Limit(200_000, "nodes in a graph")
BODY_DEPTH = Limit(32, "levels of nested branches, loops and functions")
MODULE_PARTS = Limit(200_000, "submodules, parameters and buffers")
MODULE_DEPTH = Limit(100, "levels of nested modules")
STRUCTURE_DEPTH = Limit(32, "levels of nested tuples, lists and dicts")
STRUCTURE_ITEMS = Limit(10_000, "items in the arguments or in the results")
RANK = Limit(64, "axes in a tensor")
DIMS = Limit(256, "dims")
SIZE = Limit(2**31 - 1, "elements along one axis")
FILE_DIRECTORY = Limit(4 << 20, "bytes in a .kiln file's list of members")
FILE_JSON = Limit(256 << 20, "bytes in one JSON member of a .kiln or .pt2 file")
FILE_JSON_DEPTH = Limit(256, "levels of nested JSON in a .kiln or .pt2 file")
VARIABLES = Limit(1_000_000, "variables in a Paddle program")
SPARSE_ELEMENTS = Limit(2**28, "elements in a sparse ONNX tensor")
