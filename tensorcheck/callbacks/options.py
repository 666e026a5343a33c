"""What every callback takes."""

from tensorcheck.api.arguments import Globs, Path
from tensorcheck.api.supervisor import settings_of


class CallbackOptions:
    def __init__(
        self,
        *,
        gradients: bool = False,
        trace: bool = False,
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
        for `patience` steps in a row: by default 1, or 25 under loss scaling. `trace` does the same with a `Tracer`, so
        that the message names the module in which they went bad. The other options are those of `scan`.
        """
        self._checks_gradients, self._traces = gradients or trace, trace
        self._settings = settings_of(patience, include, exclude, skip_files, config, strict, ignore, threads)
