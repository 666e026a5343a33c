"""A model's numbered layers and experts, as its tensors' names show them."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from sys import intern

from tensorcheck.patterns import regex
from tensorcheck.records.tensors import Tensor

NUMBERED = regex(r"(?:\A|(?<=\.))(0|[1-9][0-9]{0,5})\.", re.ASCII)


@dataclass(eq=False, repr=False)
class Stack:
    """Numbered layers or experts.

    `name` comes before the number, as `model.layers.` does. A member has its tensors by the rest of their names.
    """

    name: str
    members: dict[int, dict[str, Tensor]] = field(default_factory=lambda: defaultdict(dict))

    @cached_property
    def length(self) -> int:
        return max(self.members) + 1

    @cached_property
    def distinct(self) -> dict[int, dict[str, Tensor]]:
        """The first of each kind of member. The rest have the same names and shapes, and would tell nothing new."""
        firsts: dict[object, int] = {}
        for number, member in self.members.items():
            firsts.setdefault(kind_of(member), number)
        return {number: self.members[number] for number in firsts.values()}

    @cached_property
    def values(self) -> int:
        return sum(tensor.count for member in self.members.values() for tensor in member.values())

    @cached_property
    def sizes(self) -> set[int]:
        """The lengths of its tensors' axes."""
        return {size for member in self.distinct.values() for tensor in member.values() for size in tensor.shape}


def kind_of(member: dict[str, Tensor]) -> Hashable:
    """Gives a key that is equal for members whose tensors have the same names and shapes."""
    return tuple(member), tuple(map(attrgetter("shape"), member.values()))


def stacks_in(tensors: Iterable[tuple[str, Tensor]], before: str = "") -> list[Stack]:
    """Groups tensors by the first number in their names."""
    stacks: dict[str, Stack] = {}
    member: dict[str, Tensor] = {}
    prefix = ""  # of the member that was met last, which the next name is likely to share
    for name, tensor in tensors:
        if not (prefix and name.startswith(prefix)):
            found = NUMBERED.search(name)
            if not found:
                continue
            start = name[: found.start()]
            if start not in stacks:
                stacks[start] = Stack(before + start)
            prefix, member = name[: found.end()], stacks[start].members[int(found[1])]
        member[intern(name[len(prefix) :])] = tensor  # layers repeat these, so each is kept once
    return list(stacks.values())


def stacks_within(stack: Stack) -> list[Stack]:
    members = stack.distinct.items()
    return [inner for number, member in members for inner in stacks_in(member.items(), f"{stack.name}{number}.")]
