"""`python -m tests.support.cuda COMMAND...` runs a command on the stand-in, and fails on faults."""

import subprocess
import sys

from tests.support.cuda import faults

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with faults() as found:
        status = subprocess.call(sys.argv[1:])
    sys.exit(status or (f"The CUDA stand-in saw {len(found)} faults." if found else 0))
