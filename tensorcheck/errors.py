"""Reasons why a job cannot be done. A damaged checkpoint is not one of them: that is a finding."""


class TensorcheckError(Exception):
    """The job could not be done. The message is one line, written for the user."""


class ReadError(TensorcheckError):
    """An input is missing or unreadable, or it changed while it was being read."""

    path: str | None = None  # which the message leaves out

    def at(self, path: str | None) -> "ReadError":
        self.path = path
        return self


class OtherFormatError(ReadError):
    """A file may well be sound, but its format is not read."""


class DeviceError(TensorcheckError):
    """The device that was asked for is absent, or it failed."""


class PolicyError(TensorcheckError):
    """A policy, or an option that stands in for a part of one, cannot be used."""


def missing_extra(purpose: str, extra: str) -> TensorcheckError:
    return TensorcheckError(f"{purpose} needs the {extra} extra: pip install 'tensorcheck-cli[{extra}]'")
