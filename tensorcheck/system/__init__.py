"""What differs among operating systems. No other module uses a call, a flag or a path that only some of them have.

The two modules define the same interface, and `posix` says what each is for.
"""

import sys

if sys.platform == "win32":
    from tensorcheck.system.windows import *  # noqa: F403
else:
    from tensorcheck.system.posix import *  # noqa: F403
