"""What the results of `Guard` and `Tracer` share."""

from abc import abstractmethod

from tensorcheck.records import Assertable


class FinitenessResult(Assertable):
    """Lets a result be tested as a report is. It has passed if all is finite."""

    @property
    @abstractmethod
    def finite(self) -> bool: ...

    @property
    def passed(self) -> bool:
        return self.finite
