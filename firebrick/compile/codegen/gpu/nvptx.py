"""A kernel as a function for LLVM's NVPTX back end, with the parameters that the runtime passes.

IREE makes its own parameters for a `func.func`, and lowers loops and branches only in one. So this
is an `llvm.func`, of basic blocks.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from firebrick.compile.codegen.gpu.hardware import VECTOR_BYTES, WARP
from firebrick.compile.codegen.gpu.pointers import GLOBAL, SHARED
from firebrick.compile.codegen.gpu.workgroup import Shuffle, Workgroup, allocation
from firebrick.compile.codegen.values import HALF_BITS, Carried, Value
from firebrick.compile.ir.expressions import BFLOAT16, INT32

SHARED_POOL = "llvm.mlir.global external @shared() {addr_space = 3 : i32} : !llvm.array<0 x i8>"


class NvptxWorkgroup(Workgroup):
    spaces = GLOBAL, SHARED
    _synchronises = False

    def barrier(self) -> None:
        self._synchronises = True
        self.intrinsic("nvvm.barrier.cta.sync.aligned.all", self.constant(0, INT32))

    def warp_barrier(self) -> None:
        self._synchronises = True
        self.intrinsic("nvvm.bar.warp.sync", self.constant(-1, INT32))

    def _shuffle_word(self, word: Value, how: Shuffle, by: Value) -> Value:
        everyone, end = (self.constant(n, INT32) for n in (-1, 0 if how == "up" else WARP - 1))
        name = f"nvvm.shfl.sync.{how}.i32"
        return self.intrinsic(name, everyone, word, by, end, results=[INT32])[0]

    def to_bfloat16(self, x: Value) -> Value:
        if not self.gpu.tensor_cores:
            return super().to_bfloat16(x)
        bits = self.type_of(HALF_BITS, x.lanes)
        half = f"vector<{x.lanes}xbf16>" if x.lanes else "bf16"
        rounded = self.pure(f"llvm.fptrunc {x.name} : {x.type} to {half}", BFLOAT16).name
        return self.pure(f"llvm.bitcast {rounded} : {half} to {bits}", HALF_BITS, x.lanes)

    @contextmanager
    def _repeating(
        self, first: Value, last: Value, stride: Value, carry: Sequence[Value]
    ) -> Iterator[tuple[Value, Carried]]:
        test = self._label()
        counter, *variables = (
            Value(self, next(self._names), x.dtype, x.lanes) for x in (first, *carry)
        )
        self._jump(test, [first, *carry])
        self.write(f"{test}({', '.join(f'{x.name}: {x.type}' for x in (counter, *variables))}):")
        carried, inside, after = Carried(variables), self._label(), self._label()
        self.write(f"cf.cond_br {(counter < last).name}, {inside}, {after}")
        with self._block(f"{inside}:"):
            yield counter, carried
            self._jump(test, [counter + stride, *carried])
        self.write(f"{after}:")
        carried[:] = variables

    @contextmanager
    def _branch(self, condition: Value) -> Iterator[None]:
        inside, after = self._label(), self._label()
        self.write(f"cf.cond_br {condition.name}, {inside}, {after}")
        with self._block(f"{inside}:"):
            yield
            self.write(f"cf.br {after}")
        self.write(f"{after}:")

    def _jump(self, label: str, values: Sequence[Value]) -> None:
        names, types = ", ".join(x.name for x in values), ", ".join(x.type for x in values)
        self.write(f"cf.br {label}({names} : {types})")

    def _label(self) -> str:
        return f"^{next(self._names)[1:]}"

    def _allocation(self, name: str, size: int) -> list[str]:
        return allocation(name, size)

    def function(self, name: str) -> str:
        parameters = [f"{x}: {GLOBAL} {{{self._promises(x)}}}" for x in self._pointers]
        parameters += [f"{x}: i32" for x in self._operands]
        return "\n".join(
            [
                f"llvm.func @{name}({', '.join(parameters)}) attributes {{",
                f"nvvm.minctasm = {self.resident} : i32," if self.resident else "",
                "translation_info = #iree_codegen.translation_info<pipeline = "
                f"#iree_codegen.no_pipeline workgroup_size = [{self.threads}, 1, 1]>}} {{",
                f"%shared = llvm.mlir.addressof @shared : {SHARED}",
                *_register("%thread", "tid", self.threads),
                *_register("%group", "ctaid", self.groups or 2**31 - 1),
                *self._prologue,
                *self._size_lines,
                *self._lines,
                "llvm.return\n}",
            ]
        )

    def _promises(self, pointer: str) -> str:
        """With `noalias`, LLVM would move an access to what others write across a barrier."""
        is_shared = self._synchronises and pointer in self._written
        return f"llvm.align = {VECTOR_BYTES} : i64{'' if is_shared else ', llvm.noalias'}"


def _register(name: str, register: str, count: int) -> list[str]:
    """Its range lets LLVM do the arithmetic on indices in 32 bits."""
    return [
        f"{name}_word = nvvm.read.ptx.sreg.{register}.x range <i32, 0, {count}> : i32",
        f"{name} = arith.extui {name}_word : i32 to i64",
    ]
