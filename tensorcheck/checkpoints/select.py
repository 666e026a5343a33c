"""Which tensors a job covers."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from tensorcheck.paths import slashed
from tensorcheck.records import NotChecked
from tensorcheck.records.tensors import Tensor
from tensorcheck.words import matcher, matches

SKIPPED = "left out by --skip-files"

PathTest = Callable[[str], bool]


def left_out(path: str) -> NotChecked:
    return NotChecked(path=path, reason=SKIPPED, blocking=False)


def path_matcher(globs: Sequence[str]) -> PathTest:
    """Gives a test of whether any glob fits a whole path, or its end from any folder on."""
    if not globs:
        return lambda path: False
    fits = matcher(*map(slashed, globs))
    return lambda path: any(fits(slashed(path).split("/", n)[-1]) for n in range(slashed(path).count("/") + 1))


class Selection:
    """Applies `include` and `exclude` globs to tensor names, and remembers what came of them."""

    def __init__(
        self,
        include: str | Iterable[str] = (),
        exclude: str | Iterable[str] = (),
        option: str = "--include",
        skip_files: str | Iterable[str] = (),
    ) -> None:
        self.skip_files = [skip_files] if isinstance(skip_files, str) else list(skip_files)  # globs, for a search
        self.option = option  # by which the user gave `include`
        self.include = [include] if isinstance(include, str) else list(include)
        self.exclude = [exclude] if isinstance(exclude, str) else list(exclude)
        self.matched: set[str] = set()
        self.offered = self.taken = 0

    @property
    def is_narrow(self) -> bool:
        """Whether it may leave anything out."""
        return bool(self.include or self.exclude or self.skip_files)

    def covers(self, *names: str) -> bool:
        """Whether it covers a tensor, which may have a name on each of two sides."""
        if self.include and not any(matches(name, *self.include) for name in names):
            return False
        return not self.exclude or not any(matches(name, *self.exclude) for name in names)

    def takes(self, *names: str) -> bool:
        """Whether it covers a tensor of the job's input."""
        taken = self.covers(*names)
        if self.include:
            self.matched.update(glob for name in names for glob in self.include if matches(name, glob))
        self.offered += 1
        self.taken += taken
        return taken

    def takes_too(self, name: str, stored: str) -> bool:
        """Whether it takes a quantised weight by its own name, where it has left out the stored codes."""
        if not self.include or self.covers(stored) or not self.covers(name, stored):
            return False
        self.offered -= 1
        return self.takes(name)

    def of(self, tensors: list[Tensor]) -> list[Tensor]:
        """Gives those that it takes."""
        if self.include or self.exclude:
            return [tensor for tensor in tensors if self.takes(tensor.name)]
        self.offered, self.taken = self.offered + len(tensors), self.taken + len(tensors)
        return tensors

    def gaps(self) -> Iterator[NotChecked]:
        """Says what was left out. A glob that matched nothing is most likely a slip, and must not give a pass."""
        if not self.offered:
            return
        unmatched = [glob for glob in self.include if glob not in self.matched]
        for glob in unmatched:
            hint = "" if "*" in glob else f"; a glob must match the whole name, as in '*{glob}*'"
            yield NotChecked(path=None, reason=f"{self.option} '{glob}' matches no tensor{hint}", blocking=True)
        if not self.taken and not unmatched:
            yield NotChecked(path=None, reason="--exclude leaves no tensor to check", blocking=True)
        elif 0 < self.taken < self.offered:
            reason = (
                f"{self.offered - self.taken:,} of {self.offered:,} tensors, left out by {self.option} or --exclude"
            )
            yield NotChecked(path=None, reason=reason, blocking=False)
