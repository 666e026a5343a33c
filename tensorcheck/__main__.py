import gc
import os
from typing import NoReturn


def main() -> NoReturn:
    gc.set_threshold(200_000)  # records hold no cycles, and looking for some slows a large header by a third
    try:
        from tensorcheck import cli

        cli.main()
    except KeyboardInterrupt:  # during the imports
        os._exit(130)


if __name__ == "__main__":
    main()
