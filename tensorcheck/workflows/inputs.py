"""The headers of all of a job's files, for a job that must know them before it reads any value."""

from collections.abc import Iterable, Sequence

from tensorcheck.errors import TensorcheckError
from tensorcheck.records import Finding, Tensor
from tensorcheck.workflows.checkpoints import find_checkpoints
from tensorcheck.workflows.headers import Headers, Member
from tensorcheck.workflows.selection import Selection


class Inputs:
    def __init__(self, paths: Sequence[str], selection: Selection) -> None:
        self.checkpoints, self.not_checked = find_checkpoints(paths)
        self.members: list[Member] = []
        self.findings: list[Finding] = []
        for checkpoint in self.checkpoints:
            headers = Headers(checkpoint, selection)
            self.members += headers.members
            self.findings += headers.findings
            self.not_checked += headers.not_checked
        self.members = list({member.path: member for member in self.members}.values())  # two indexes may share one
        self.not_checked += selection.gaps()

    @property
    def size(self) -> int:
        return sum(tensor.size for member in self.members for tensor in member.tensors)

    @property
    def is_whole(self) -> bool:
        """Whether all that was asked for is there."""
        return not any(item.blocking for item in self.not_checked) and all(f.severity != "error" for f in self.findings)


def refuse_what_an_npu_lacks(tensors: Iterable[Tensor], hint: str) -> None:
    from tensorcheck.calculators.npu import require

    try:
        for tensor in tensors:
            require(tensor.dtype, tensor.name)
    except TypeError as error:
        raise TensorcheckError(f"{error}; {hint}") from None
