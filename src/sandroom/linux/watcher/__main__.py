"""Run as `python -I -S FOLDER USER_NAMESPACE OWNER`, with two descriptors: the second a pidfd.

Its working folder is SANDROOM_HOME.
"""

import os
import sys

# Importing the whole of Sandroom would take ten times as long, and three times the memory.
package = sys.modules["sandroom"] = type(sys)("sandroom")
package.__path__ = [os.path.normpath(f"{__file__}/../../..")]

from sandroom.linux.watcher.loop import main  # noqa: E402

main(*map(int, sys.argv[1:]))
