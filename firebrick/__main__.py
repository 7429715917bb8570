"""`python -m firebrick` is the `firebrick` command."""

import sys

from firebrick.tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
