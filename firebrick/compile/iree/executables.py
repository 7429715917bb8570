"""A module's kernels, each compiled once, in IREE's stream dialect."""

import math

from firebrick.compile.codegen.builder import Builder

# IREE sets up its passes anew for each executable, and compiles several in parallel.
_KERNELS_PER_EXECUTABLE = 32


class Executables:
    def __init__(self, *, linked: bool = False) -> None:
        """If IREE will link the executables into one, no two may hold the same globals."""
        self._linked = linked
        self._symbols: dict[tuple[str, int | None], str] = {}
        # Each has its globals, and its kernels' exports and code.
        self._executables: list[tuple[str, list[tuple[str, str]]]] = []
        self._filling: dict[
            str, int
        ] = {}  # the executable that takes new kernels, by their globals

    def symbol(self, code: Builder, groups: int | None) -> str:
        """The kernel's name. If `groups` is None, each dispatch gives the number of workgroups."""
        key, declared = (code.function("kernel"), groups), code.globals()
        if key not in self._symbols:
            number = self._filling.get(declared)
            most = math.inf if self._linked and declared else _KERNELS_PER_EXECUTABLE
            if number is None or len(self._executables[number][1]) == most:
                number = self._filling[declared] = len(self._executables)
                self._executables.append((declared, []))
            name = f"kernel{len(self._symbols)}"
            self._symbols[key] = f"@executable{number}::@{name}"
            self._executables[number][1].append((_export(name, groups), code.function(name)))
        return self._symbols[key]

    def text(self) -> str:
        lines = []
        for number, (declared, kernels) in enumerate(self._executables):
            exports, functions = zip(*kernels, strict=True)
            lines += [f"stream.executable private @executable{number} {{", *exports]
            lines += [f"builtin.module {{{declared}", *functions, "}", "}"]
        return "\n".join(lines)


def _export(name: str, groups: int | None) -> str:
    return (
        f"stream.executable.export public @{name} "
        f"workgroups({'' if groups else '%groups: index'}) -> (index, index, index) {{\n"
        + (f"%groups = arith.constant {groups} : index\n" if groups else "")
        + "%one = arith.constant 1 : index\n"
        "stream.return %groups, %one, %one : index, index, index\n}"
    )
