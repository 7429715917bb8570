"""An entry of the compile cache serves only the key that it was written under."""

import pytest

from firebrick.compile.iree import compiler
from firebrick.compile.targets import TARGETS

OLD, NEW = TARGETS["x86-64-v2"], TARGETS["x86-64-v3"]


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """The texts that reached a stand-in for the compiler, which returns them reversed."""
    texts = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(
        compiler, "compile_str", lambda text, **_: texts.append(text) or text[::-1].encode()
    )
    return texts


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: other,
        lambda own, other: own[:32] + other[32:],
        lambda own, other: own[:-1],
        lambda own, other: own[:32],
        lambda own, other: b"",
    ],
    ids=["swapped", "other code", "truncated", "no code", "empty"],
)
def test_an_entry_that_is_not_its_keys_own_is_compiled_again(damage, compiled, tmp_path):
    for text in ("one", "two"):
        compiler.compile_module(text, OLD)
    entries = {path: path.read_bytes() for path in tmp_path.rglob("*.module")}
    for (path, own), other in zip(entries.items(), reversed(entries.values()), strict=True):
        path.write_bytes(damage(own, other))
    for _ in range(2):
        assert [compiler.compile_module(text, OLD) for text in ("one", "two")] == [b"eno", b"owt"]
    assert compiled == ["one", "two"] * 2


def test_the_key_covers_the_target_and_the_compiler(compiled, tmp_path, monkeypatch):
    (other := tmp_path / "iree-compile").touch(mode=0o700)
    changes = [
        lambda: None,
        lambda: monkeypatch.setattr(compiler, "IREE_VERSION", "99"),
        lambda: monkeypatch.setenv("IREE_LLVM_EMBEDDED_LINKER_PATH", "lld"),
        lambda: monkeypatch.setenv("IREE_TOOL_PATH", str(tmp_path)),
        lambda: other.write_text("rebuilt"),
    ]
    for number, change in enumerate(changes, 1):
        change()
        for target in (OLD, NEW, OLD):
            compiler.compile_module("one", target)
        assert len(compiled) == 2 * number
