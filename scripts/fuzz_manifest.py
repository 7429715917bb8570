"""Feeds the reader bricks whose manifest is wrong but has the right checksum.

python -m scripts.fuzz_manifest -max_total_time=120  # with atheris, which the peers extra has
"""

import contextlib
import copy
import json
import sys
import tempfile
import zlib
from pathlib import Path

BRICK = Path(__file__).parents[1] / "tests" / "fixtures" / "format-1.brick"
ODD = [None, True, -1, 0, 1, 63, 64, 2**31, 2**40, 2**63 - 1, 10**30, 0.5, float("nan")]
ODD += ["", "arena", "cuda", "sm_", "int8", "object", [], {}, [[]], [0], [2**40] * 9, {"array": 9}]


def parts(path):
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    header["__metadata__"]["firebrick.manifest"] = json.loads(
        header["__metadata__"]["firebrick.manifest"]
    )
    return header, content[end:]


def write(path, header, data):
    header = copy.copy(header)
    with contextlib.suppress(KeyError, TypeError):
        text = json.dumps(header["__metadata__"]["firebrick.manifest"])
        sealed = {
            "firebrick.manifest": text,
            "firebrick.checksum": f"{zlib.crc32(text.encode()):010}",
        }
        header["__metadata__"] = header["__metadata__"] | sealed
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % 64)
    path.unlink(missing_ok=True)  # an earlier model may have it mapped
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def mutated(value, below):
    """A copy with one thing changed. `below(n)` chooses a number under n."""
    if not isinstance(value, dict | list) or not value or not below(12):
        near = [value + 1, value - 1, value + 64] * 4 if type(value) is int else []
        return (near + ODD)[below(len(near + ODD))]
    value = copy.copy(value)
    key = list(value)[below(len(value))] if isinstance(value, dict) else below(len(value))
    if below(12):
        value[key] = mutated(value[key], below)
    else:
        del value[key]
    return value


def try_one(path, header, data, below):
    """Does all that runs none of the brick's code. Only Firebrick's errors may come of it."""
    import firebrick
    from firebrick.tools.cli.inspect import facts_of

    if below(8):
        metadata = header["__metadata__"]
        changed = {"firebrick.manifest": mutated(metadata["firebrick.manifest"], below)}
        header = header | {"__metadata__": metadata | changed}
    else:
        header = mutated(header, below)
    try:
        facts_of(write(path, header, data))
        with firebrick.load(path, threads=1, memory_limit=2**30) as model:
            repr(model.memory)
            model.clone().state_dict()
    except firebrick.FirebrickError:
        return False
    return True


def main():
    import atheris

    with atheris.instrument_imports(include=["firebrick"]):
        import firebrick.tools.cli  # noqa: F401
    with tempfile.TemporaryDirectory() as folder:
        header, data = parts(BRICK)

        def run(choices):
            provider = atheris.FuzzedDataProvider(choices)
            below = lambda n: n - 1 - provider.ConsumeIntInRange(0, n - 1)  # noqa: E731
            try_one(Path(folder, "brick"), header, data, below)

        atheris.Setup(sys.argv, run)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
