"""`firebrick build --dump-ir`: a file of the IR after each stage and pass, and a table of times."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from firebrick.compile.events import Event, observing
from firebrick.compile.ir.printer import program_text
from firebrick.compile.ir.program import Program
from firebrick.runtime.errors import naming_file
from firebrick.runtime.system.files import PathLike

INDEX = "times.tsv"
_HEADER = "seconds\tstage\tsubject\tfile\n"
_LONGEST_NAME = 100


@contextmanager
def dumping_ir(folder: PathLike) -> Iterator[None]:
    """Dumps the build within this. Files are written as it goes, so a failed build leaves them too.

    An earlier dump in the folder is removed first. Nothing else there is touched.
    """
    with observing(_Dump(Path(folder)).add):
        yield


class _Dump:
    def __init__(self, folder: Path) -> None:
        self._folder, self._index = folder, folder / INDEX
        self._names: dict[str, str] = {}
        self._counts: Counter[str] = Counter()
        with naming_file(folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._remove_earlier_dump()
            self._write(INDEX, _HEADER)

    def add(self, event: Event) -> None:
        # The check compiles variants of the recipe, which are not what the user asked to see.
        if event.within == "check":
            return
        match event.result:
            case Program():
                note = f"# after {event.name}, which took {event.seconds:.6f} s\n"
                self._add(event, event.subject, "ir", note + program_text(event.result))
            case str():
                self._add(event, event.subject, "mlir", event.result)
            case dict():
                self._list(f"{event.seconds:.6f}", event.name, "", "")
                for subject, graph in event.result.items():
                    self._add(event, subject, "fx", "".join(map(_node_text, graph.nodes)))
            case _:
                self._list(f"{event.seconds:.6f}", event.name, self._name(event.subject), "")

    def _add(self, event: Event, subject: str, suffix: str, text: str) -> None:
        name = self._name(subject)
        file = f"{name}.{self._counts[name]:02}-{event.name}.{suffix}"
        self._counts[name] += 1
        self._write(file, text)
        self._list(
            f"{event.seconds:.6f}" if subject == event.subject else "", event.name, name, file
        )

    def _name(self, subject: str) -> str:
        """A distinct name that any file system takes, whatever the user has called an objective."""
        if subject not in self._names:
            name = re.sub(r"[^A-Za-z0-9_.-]", "_", subject)[:_LONGEST_NAME]
            is_taken = name.lower() in map(str.lower, self._names.values())
            self._names[subject] = f"{name}~{len(self._names)}" if is_taken else name
        return self._names[subject]

    def _write(self, file: str, text: str) -> None:
        path = self._folder / file
        with naming_file(path), path.open("x", encoding="utf-8") as stream:
            stream.write(text)

    def _list(self, *columns: str) -> None:
        with naming_file(self._index), self._index.open("a", encoding="utf-8") as stream:
            stream.write("\t".join(columns) + "\n")

    def _remove_earlier_dump(self) -> None:
        text = self._index.read_text("utf-8", "replace") if self._index.is_file() else ""
        if text.startswith(_HEADER):
            listed = {row.rpartition("\t")[2] for row in text.splitlines()[1:]}
            for path in list(self._folder.iterdir()):
                if path.name in listed or path == self._index:
                    path.unlink()


def _node_text(node: Any) -> str:
    """One line for a node of an fx graph. A retargeting build has none, and needs no torch."""
    value, location = node.meta.get("val"), node.meta.get("location")
    kind = f": {value.dtype}{list(value.shape)}" if hasattr(value, "shape") else ""
    arguments = [*map(repr, node.args), *(f"{key}={each!r}" for key, each in node.kwargs.items())]
    comment = f"  # {location.brief}" if location else ""
    return f"{node.name}{kind} = {node.target}({', '.join(arguments)}){comment}\n"
