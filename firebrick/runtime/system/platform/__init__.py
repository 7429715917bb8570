"""Everything that differs between Linux, macOS and Windows. Other modules only call `OS`."""

import sys

from firebrick.runtime.system.platform.base import OperatingSystem

if sys.platform == "linux":
    from firebrick.runtime.system.platform.linux import Linux as _Current
elif sys.platform == "darwin":
    from firebrick.runtime.system.platform.posix import MacOs as _Current
elif sys.platform == "win32":
    from firebrick.runtime.system.platform.windows import Windows as _Current
else:
    from firebrick.runtime.system.platform.posix import Posix as _Current

OS: OperatingSystem = _Current()
