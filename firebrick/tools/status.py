"""The verification statuses that a build records in a brick."""

from firebrick.runtime.manifest import Manifest

VERIFIED, STREAMED, BY_BLOCKS = "verified", "verified by streaming", "verified by blocks"
BY_GOLDENS, INCONCLUSIVE = "verified by goldens", "inconclusive"

_MEANINGS = {
    INCONCLUSIVE: "its build found no difference from eager, but could not have shown one",
    BY_GOLDENS: "it was compiled from another brick, and met that one's goldens",
    STREAMED: "its build compared it, paged, with an eager run that read the weights as it went",
    BY_BLOCKS: "its build compared a model of its distinct blocks with eager, and not all of it",
}


def notes_on(manifest: Manifest) -> list[str]:
    status = manifest["verification"]
    return [f"The brick is {status}: {_MEANINGS[status]}."] if status in _MEANINGS else []
