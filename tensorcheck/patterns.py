"""Regular expressions that are compiled when they are first used, since a run needs few of them."""

import re
from typing import Any, AnyStr, cast


class _Pattern:
    def __init__(self, pattern: str | bytes, flags: int) -> None:
        self.pattern, self._flags = pattern, flags

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, member := getattr(re.compile(self.pattern, self._flags), name))
        return member


def regex(pattern: AnyStr, flags: int = 0) -> re.Pattern[AnyStr]:
    """Gives a pattern that is compiled on first use. Call its methods, since the functions of `re` refuse it."""
    return cast(re.Pattern[AnyStr], _Pattern(pattern, flags))
