"""Files that a brick carries for its user, such as a tokenizer. Each is a compressed attachment."""

import zlib
from collections.abc import Iterator, Mapping

from firebrick.runtime.format.storage import Memory, Storage
from firebrick.runtime.manifest import RESERVED_PREFIX

_PREFIX = f"{RESERVED_PREFIX}asset/"


def as_attachments(assets: Mapping[str, bytes]) -> dict[str, Storage]:
    return {_PREFIX + name: Memory.of(zlib.compress(content)) for name, content in assets.items()}


class Assets(Mapping[str, bytes]):
    """The assets among a brick's attachments. A look-up reads one, and verifies its checksum."""

    def __init__(self, attachments: Mapping[str, Storage]) -> None:
        self._stored = {
            name.removeprefix(_PREFIX): storage
            for name, storage in attachments.items()
            if name.startswith(_PREFIX)
        }

    def __getitem__(self, name: str) -> bytes:
        return zlib.decompress(b"".join(bytes(piece) for _, piece in self._stored[name].pieces()))

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def __repr__(self) -> str:
        return f"Assets({list(self)})"
