"""Whether an exception comes from the user's own code."""

import sys
import traceback


def users_lines(error: BaseException) -> str:
    """The traceback's last three lines of user code, formatted for a message. Empty if none."""
    if "torch" not in sys.modules:  # so no recipe has been read
        return ""
    from firebrick.export.source_location import is_user_code

    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if is_user_code(frame.filename) and frame.line]
    return "".join(f"\n  {frame.filename}:{frame.lineno}: {frame.line}" for frame in own[-3:])
