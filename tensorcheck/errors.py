"""Reasons why a job cannot be done. A damaged checkpoint is a finding, and raises only if its report is asked to."""


class TensorcheckError(Exception):
    """The job could not be done. The message is one line, written for the user."""


class ReadError(TensorcheckError):
    """An input is missing or unreadable, or it changed while it was being read."""

    path: str | None = None  # which the message leaves out

    def at(self, path: str | None) -> "ReadError":
        self.path = path
        return self


class LimitError(ReadError):
    """A file is past a stated limit. It may well be sound, so it is refused and not failed."""

    @classmethod
    def beyond(cls, limit: int, what: str) -> "LimitError":
        return cls(f"it is past tensorcheck's limit of {limit:,} {what}")


class AbsentError(ReadError):
    """A server has no such file."""


class ForbiddenError(ReadError):
    """A server refuses a file. A store that may not be listed says this of an absent one too."""


class TargetIsReadError(TensorcheckError):
    """The job was about to read the file that its output would replace."""


class OtherFormatError(ReadError):
    """A file may well be sound, but its format is not read."""


class DeviceError(TensorcheckError):
    """The device that was asked for is absent, or it failed."""


class PolicyError(TensorcheckError):
    """A policy, or an option that stands in for a part of one, cannot be used."""


class OptionError(ValueError):
    """Options that do not go together. `args[0]` names them as the command line does, and its text as keywords."""

    def __str__(self) -> str:
        words = str(self.args[0]).replace(" -p ", " p = ").split(" ")
        return " ".join(word[2:].replace("-", "_") if word.startswith("--") else word for word in words)


class CheckFailedError(TensorcheckError):
    """A report that did not pass was asked to raise. The message is its text, which may have many lines."""

    def __init__(self, message: str, report: object = None) -> None:
        super().__init__(message)
        self.report = report


class RunStoppedError(CheckFailedError):
    """A callback has stopped a training run. `last_good` is the path of the save to resume from, if there is one."""

    def __init__(self, message: str, last_good: str | None = None) -> None:
        super().__init__(message)
        self.last_good = last_good


def missing_extra(purpose: str, extra: str) -> TensorcheckError:
    return TensorcheckError(f"{purpose} needs the {extra} extra: pip install 'tensorcheck-cli[{extra}]'")


def said_by(error: Exception) -> str:
    """Gives the start of another library's message, on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:300].rstrip(". ")
