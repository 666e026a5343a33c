import os
from typing import NoReturn

from tensorcheck.collector import rare_collections


@rare_collections()
def main() -> NoReturn:
    try:
        from tensorcheck import cli

        cli.main()
    except KeyboardInterrupt:  # during the imports
        os._exit(130)


if __name__ == "__main__":
    main()
