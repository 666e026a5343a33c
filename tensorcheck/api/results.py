"""What the results of `Guard` and `Tracer` share."""

from abc import ABC, abstractmethod
from typing import Self

from tensorcheck.errors import CheckFailedError


class FinitenessResult(ABC):
    """Lets a result be tested as a report is. It has passed if all is finite."""

    @property
    @abstractmethod
    def finite(self) -> bool: ...

    @property
    def passed(self) -> bool:
        return self.finite

    def __bool__(self) -> bool:
        return self.finite

    def raise_on_failure(self) -> Self:
        """Raises CheckFailedError unless all is finite."""
        if not self.finite:
            raise CheckFailedError(str(self), self)
        return self
