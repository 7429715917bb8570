"""Unrolls torch's foreach ops wherever a trace meets them."""

from firebrick.export.overrides.table import OVERRIDES
from firebrick.export.trace.foreach import UNROLLED
from firebrick.export.trace.recorder import EXPANDED_AT_ONCE

OVERRIDES.update(UNROLLED)
# No function mode sees what TorchScript calls, or what one of torch's Python functions does.
EXPANDED_AT_ONCE.update(UNROLLED)
