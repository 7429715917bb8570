"""Has IREE compile a GPU's kernels, and puts their code beside the table of launches."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from firebrick.compile.codegen.gpu.emulation import PARAMETER_BYTES
from firebrick.compile.codegen.gpu.nvptx import SHARED_POOL
from firebrick.compile.codegen.gpu.workgroup import Workgroup
from firebrick.compile.iree import compiler
from firebrick.compile.iree.executables import Executables
from firebrick.compile.iree.gpu_module import GpuModule
from firebrick.compile.iree.module import FunctionWriter, dispatch_text
from firebrick.compile.targets import Target
from firebrick.runtime.format.launches import Kernel, LaunchModule, Table
from firebrick.runtime.manifest import CUDA
from firebrick.runtime.system.detect import default_threads

SEPARATOR = "\n// -----\n"  # MLIR's own, between the modules of one file
# Images compile side by side, and a GPU's driver compiles only those that a program launches from.
IMAGE_CHARACTERS = 1 << 20
# Each kernel has its own parameters, but IREE wants a layout.
_LAYOUT = "#hal.pipeline.layout<bindings = [#hal.pipeline.binding<storage_buffer>]>"


def sources_of(module: GpuModule, target: Target) -> tuple[str, Table]:
    """The MLIR of all the images, and the table that refers to them."""
    codes, functions = module.finish()
    named = {f"kernel{number}": code for number, code in enumerate(codes)}
    images: list[dict[str, str]] = [{}]
    kernels = []
    for name, code in named.items():
        if target.device == CUDA:
            if sum(map(len, images[-1].values())) >= IMAGE_CHARACTERS:
                images.append({})
            images[-1][name] = code.function(name)
        image = len(images) - 1
        kernels.append(
            Kernel(image=image, name=name, threads=code.threads, shared=code.shared_bytes)
        )
    texts = map(_executable, filter(None, images)) if target.device == CUDA else [_emulated(named)]
    return SEPARATOR.join(texts), Table(kernels=kernels, functions=functions)


def compile_images(text: str, table: Table, target: Target, *, cache: bool) -> bytes:
    def compiled(source: str) -> bytes:
        return compiler.compile_module(source, target, cache=cache)

    sources: Sequence[str] = text.split(SEPARATOR) if text else []
    with ThreadPoolExecutor(default_threads()) as pool:
        return LaunchModule(table, list(pool.map(compiled, sources))).encoded()


def _executable(functions: dict[str, str]) -> str:
    exports = (
        f"hal.executable.export public @{name} ordinal({number}) layout({_LAYOUT})"
        for number, name in enumerate(functions)
    )
    inner = ["builtin.module {", SHARED_POOL, *functions.values(), "}"]
    return "\n".join(["hal.executable.source public @kernels {", *exports, *inner, "}"])


def _emulated(kernels: dict[str, Workgroup]) -> str:
    """A CPU's module, with a function of the parameters and the grid for each kernel."""
    executables, functions = Executables(), [FunctionWriter("nothing", 0).text()]
    for name, code in kernels.items():
        function = FunctionWriter(name, 1, "%groups: i64")
        function.import_buffer(0, size := function.constant(PARAMETER_BYTES))
        groups = function.define("arith.index_cast %groups : i64 to index")
        parameters = function.range("rw", 0, function.constant(0), size)
        call = f"{executables.symbol(code, None)}[{groups}]"
        function.execute([[dispatch_text(call, [parameters])]])
        functions.append(function.text())
    return "\n".join([executables.text(), *functions])
