"""What every callback takes."""

from typing import NamedTuple

from tensorcheck.api.arguments import Globs, Path, globs, optional_path
from tensorcheck.checkpoints.select import Selection
from tensorcheck.commands import policy_file
from tensorcheck.rules.policy import Policy


class Settings(NamedTuple):
    gradients: bool
    patience: int | None
    selection: Selection
    policy: Policy
    threads: int | None


class Options:
    def __init__(
        self,
        *,
        gradients: bool = False,
        patience: int | None = None,
        include: Globs = (),
        exclude: Globs = (),
        skip_files: Globs = (),
        config: Path | None = None,
        strict: bool | None = None,
        ignore: Globs = (),
        threads: int | None = None,
    ) -> None:
        """`gradients` has them checked before each step of the optimizer. The run stops when they have not been finite
        for `patience` steps in a row: by default 1, or 25 under loss scaling. The other options are those of `scan`.
        """
        if patience is not None and patience < 1:
            raise ValueError(f"patience must be at least 1, not {patience!r}")
        policy = policy_file.load(optional_path(config), strict, globs(ignore), None, None)
        selection = Selection(include, exclude, skip_files=skip_files)
        self._settings = Settings(gradients, patience, selection, policy, threads)
