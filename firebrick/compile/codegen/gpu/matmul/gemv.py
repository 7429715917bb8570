"""The matmul of a few rows, as in decoding. Each weight goes straight from memory to one thread.

A warp's lanes divide K, for a few columns, and then add their sums by shuffles.
"""

import itertools
from collections.abc import Iterator, Sequence

from firebrick.compile.codegen.gpu.hardware import VECTOR_BYTES, WARP
from firebrick.compile.codegen.gpu.matmul.indices import WORD, cast
from firebrick.compile.codegen.gpu.matmul.results import SharedSums
from firebrick.compile.codegen.gpu.matmul.sources import Source
from firebrick.compile.codegen.gpu.matmul.tiling import GEMV_COLUMNS, Tile, Tiling
from firebrick.compile.codegen.gpu.pointers import aligned
from firebrick.compile.codegen.gpu.workgroup import Workgroup
from firebrick.compile.codegen.iteration import unravel
from firebrick.compile.codegen.quantized import LINE, QuantizedWeight
from firebrick.compile.codegen.values import Index, Value, fma, least, select
from firebrick.compile.ir.expressions import BOOL, FLOAT32, INT64
from firebrick.runtime.format.quantized import GROUP, PANEL, RUN

# Converting an integer is slow. Its bits are put in the mantissa of one of these powers of two
# instead, whose last place is 1, or a sixteenth as in a zero point.
_UNITS, _SIXTEENTHS = (127 + 23) << 23, (127 + 19) << 23
_LINE_LANES = LINE // VECTOR_BYTES


def strided_gemv(
    kernel: Workgroup, tiling: Tiling, left: Source, right: Source, tile: Tile, done: SharedSums
) -> None:
    way, own = _warps_place(kernel, tiling)
    rows = _origins(left, tile, tile.top, tiling.height)
    columns = _origins(right, tile, tile.edge + cast(own, tile.edge.dtype), GEMV_COLUMNS)
    first = tile.start + ((way * WARP + kernel.lane) * right.lanes).cast(tile.start.dtype)
    zeros = [kernel.constant(0, tiling.arithmetic.sums)] * (tiling.height * GEMV_COLUMNS)
    with kernel.loop(first, tile.stop, tiling.slice_k, carry=zeros) as (k, sums):
        (k,) = kernel.unify(k)
        weights = [_elements(right, origin, k, right.lanes) for origin in columns]
        inputs = [_elements(left, origin, k, right.lanes) for origin in rows]
        pairs = zip(itertools.product(inputs, weights), sums, strict=True)
        sums.update(_dot(x, weight, old) for (x, weight), old in pairs)
    for row, column, total in _across_lanes(kernel, sums, 1):
        done.view(way, row, own + column).store(0, total)


def quantized_gemv(
    kernel: Workgroup,
    tiling: Tiling,
    left: Source,
    weight: QuantizedWeight,
    tile: Tile,
    done: SharedSums,
) -> None:
    """A warp takes a panel. A lane's 16 bytes are a run or two of inputs, for each of 4 outputs."""
    (way, own), word, lane = _warps_place(kernel, tiling), tile.start.dtype, kernel.lane
    rows, last = _origins(left, tile, tile.top, tiling.height), weight.scale.size - 1
    panel = least(tile.edge + cast(own, word), last) // PANEL
    quarter, line_steps = lane % _LINE_LANES * GEMV_COLUMNS, GROUP // weight.lines
    at_once = tiling.ways * WARP // _LINE_LANES
    own_line = ((way * WARP + lane) // _LINE_LANES).cast(word)
    zero = kernel.constant(0, FLOAT32)
    zeros = [zero] * (tiling.height * GEMV_COLUMNS)
    with kernel.loop(tile.start, tile.stop, tiling.slice_k, carry=zeros) as (start, sums):
        for more in range(0, tiling.slice_k // line_steps, at_once):
            line = start // line_steps + own_line + more
            inside = least(line, weight.group_count * weight.lines - 1)
            levels, steps = _levels(weight, panel, inside, quarter.cast(word))
            first = line // weight.lines * GROUP + line % weight.lines * RUN
            runs = [first + half * GROUP // 2 for half in range(line_steps // RUN)]
            inputs = [
                [x for k in runs for x in _scaled_run(left, weight, origin, k, tile.stop)]
                for origin in rows
            ]
            pairs = itertools.product(inputs, zip(levels, steps, strict=True))
            sums.update(
                fma(_dot(x, column, zero), step, old)
                for (x, (column, step)), old in zip(pairs, sums, strict=True)
            )
    for row, column, total in _across_lanes(kernel, sums, _LINE_LANES):
        place = own + quarter + column
        scale = weight.scale.load(least(tile.edge.cast(INT64) + place, last))
        done.view(way, row, place).store(0, total * scale)


def _warps_place(kernel: Workgroup, tiling: Tiling) -> tuple[Index, Index]:
    """This warp's way, and its first column in the tile."""
    _, width = tiling.warp_tile
    way, across = unravel(kernel.warp, (tiling.ways, tiling.width // width))
    return way, across * width


def _origins(source: Source, tile: Tile, first: Value, count: int) -> list[Index]:
    sides = first.kernel.unify(*(least(first + n, source.sides - 1) for n in range(count)))
    return [source.origin(tile.matrix, side) for side in sides]


def _elements(source: Source, origin: Index, k: Value, count: int) -> list[Value]:
    steps = (k + at for at in range(0, count, source.lanes))
    vectors = [source.decode(source.fetch(origin, step), origin, step) for step in steps]
    return [each.lane(n) for each in vectors for n in range(source.lanes)]


def _scaled_run(
    left: Source, weight: QuantizedWeight, origin: Index, k: Value, stop: Value
) -> list[Value]:
    """A run of a row's inputs times their scales, or zeros if it lies past `stop`."""
    is_inside = k < stop
    k = select(is_inside, k, 0)
    scales = aligned(weight.input_scale).load(k, RUN)
    inputs = enumerate(_elements(left, origin, k, RUN))
    return [select(is_inside, x * scales.lane(n), 0) for n, x in inputs]


def _levels(
    weight: QuantizedWeight, panel: Index, line: Index, column: Value
) -> tuple[list[list[Value]], list[Value]]:
    """For 4 outputs from `column` on: the line's integers less their zero point, and their step."""
    at = column * RUN + weight.line_at(panel, 0, line)
    words = aligned(weight.integers).load(at, VECTOR_BYTES).reinterpreted(WORD)
    settings, at = aligned(weight.groups), column + weight.steps_at(panel, line // weight.lines)
    bytes_, levels = range(0, 32, 8), []
    steps = settings.load(at, GEMV_COLUMNS).reinterpreted(WORD).lane(0)
    if weight.bits == 4:
        zeros = settings.load(at + PANEL, GEMV_COLUMNS).reinterpreted(WORD).lane(0)
        for word, byte in zip(map(words.lane, range(GEMV_COLUMNS)), bytes_, strict=True):
            zero = _as_float(zeros >> byte & 0xFF, _SIXTEENTHS)
            nibbles = (half >> n & 0xF0 for half in (word << 4, word) for n in bytes_)
            levels.append([_as_float(each, _SIXTEENTHS) - zero for each in nibbles])
    else:
        for word in (words.lane(n) ^ 0x80808080 for n in range(GEMV_COLUMNS)):
            levels.append([_as_float(word >> n & 0xFF, _UNITS) - (2**23 + 128) for n in bytes_])
    return levels, [_as_float(steps >> n & 0xFF, _UNITS) - 2**23 for n in bytes_]


def _as_float(bits: Value, power: int) -> Value:
    return (bits | power).bitcast(FLOAT32)


def _dot(first: Sequence[Value], second: Sequence[Value], total: Value) -> Value:
    for a, b in zip(first, second, strict=True):
        total = fma(a, b, total)
    return total


def _across_lanes(
    kernel: Workgroup, sums: Sequence[Value], gap: int
) -> Iterator[tuple[Index, Index, Value]]:
    """Adds the sums of lanes that lie `gap` apart, and gives each total's row and column to one.

    A lane keeps half of its sums at each exchange, so there is about one shuffle for each.
    """
    first, is_spare = kernel.constant(0, INT64), kernel.constant(False, BOOL)
    while gap < WARP:
        is_upper, half = (kernel.lane & gap).ne(0), len(sums) // 2
        if half:
            sums = [
                select(is_upper, b, a) + kernel.shuffle(select(is_upper, a, b), "bfly", gap)
                for a, b in zip(sums[:half], sums[half:], strict=True)
            ]
            first += select(is_upper, half, 0)
        else:
            sums, is_spare = [sums[0] + kernel.shuffle(sums[0], "bfly", gap)], is_spare | is_upper
        gap *= 2
    for _ in kernel.when(~is_spare):
        for number, total in enumerate(sums):
            row, column = unravel(first + number, (-1, GEMV_COLUMNS))
            yield row, column, total
