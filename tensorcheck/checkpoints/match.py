"""Pairs the names of two checkpoints."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tensorcheck.errors import TensorcheckError
from tensorcheck.records.comparisons import Prefixes

MAX_PREFIX_PARTS = 6
_WRAPPERS = re.compile(r"\A((module|model|transformer|_orig_mod|base_model|backbone)\.)*")

Link = tuple[str, str]


@dataclass
class Matching:
    pairs: dict[str, str]
    only_in_a: list[str]
    only_in_b: list[str]
    prefixes: tuple[Prefixes, ...]
    ambiguous: list[str]  # of `only_in_a`


def match(a: Collection[str], b: Collection[str], renames: Sequence[tuple[str, str]] = ()) -> Matching:
    """Pairs equal names, once those of `a` have been renamed, and then those that differ by a leading prefix."""
    if not renames and list(a) == list(b):
        return Matching(dict(zip(a, b, strict=True)), [], [], (), [])
    originals, b = _renamed(a, b, renames) if renames else dict(zip(a, a, strict=True)), dict.fromkeys(b)
    pairs = {name: name for name in originals if name in b}
    links = _links([name for name in originals if name not in pairs], [name for name in b if name not in pairs])
    by_prefixes, used = _settle(links)
    pairs |= by_prefixes
    taken, linked = set(pairs.values()), {x for x, y in links}
    return Matching(
        {original: pairs[name] for name, original in originals.items() if name in pairs},
        [original for name, original in originals.items() if name not in pairs],
        [name for name in b if name not in taken],
        tuple(Prefixes(*prefixes, count) for prefixes, count in used.most_common()),
        [original for name, original in originals.items() if name in linked and name not in pairs],
    )


def _renamed(a: Collection[str], b: Collection[str], renames: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Gives the original of each new name. All renames apply at once, and an empty OLD stands for the start."""
    table = dict(renames)
    for old, new in renames:
        if not any(old in name for name in a):
            hint = f"; did you mean --rename {new}={old}?" if any(old in name for name in b) else ""
            raise TensorcheckError(f"--rename {old}={new}: no name of the first checkpoint holds {old!r}{hint}")
    front = table.pop("", "")
    pattern = re.compile("|".join(map(re.escape, sorted(table, key=len, reverse=True))) or "(?!)")
    originals: dict[str, str] = {}
    for name in a:
        new = front + pattern.sub(lambda found: table[found[0]], name)
        if (first := originals.setdefault(new, name)) != name:
            raise TensorcheckError(f"--rename turns both {first} and {name} into {new}")
    return originals


def _links(a: Sequence[str], b: Sequence[str]) -> list[Link]:
    """Lists the pairs that differ by a prefix: any that one side lacks, or one wrapper's in place of another's."""
    in_a, in_b, cores = set(a), set(b), defaultdict(list)
    for name in b:
        cores[_WRAPPERS.sub("", name)].append(name)
    links = [(name, rest) for name in a for rest in _rests(name) if rest in in_b]
    links += [(rest, name) for name in b for rest in _rests(name) if rest in in_a]
    links += [(name, other) for name in a for other in cores.get(_WRAPPERS.sub("", name), ())[:2]]
    return list(dict.fromkeys(links))


def _rests(name: str) -> Iterator[str]:
    """Gives the name without each of its prefixes in turn. A layer's number is no prefix."""
    for _ in range(MAX_PREFIX_PARTS):
        part, dot, name = name.partition(".")
        if not dot or part.isdigit():
            return
        yield name


def _settle(links: Iterable[Link]) -> tuple[dict[str, str], Counter[Link]]:
    """Chooses pairs, first by the prefixes that explain the most. A name with a second candidate stays unpaired."""
    groups: dict[Link, dict[str, str]] = defaultdict(dict)
    for_a, for_b = defaultdict(set), defaultdict(set)
    for x, y in links:
        groups[_prefixes(x, y)][x] = y
        for_a[x].add(y)
        for_b[y].add(x)
    pairs: dict[str, str] = {}
    taken: set[str] = set()
    used: Counter[Link] = Counter()
    for prefixes, group in sorted(groups.items(), key=lambda item: -len(item[1])):
        free = {x: y for x, y in group.items() if x not in pairs and y not in taken}
        claimed = set(free.values())
        for x, y in free.items():
            if for_a[x] - taken <= claimed and all(other in free or other in pairs for other in for_b[y]):
                pairs[x] = y
                taken.add(y)
                used[prefixes] += 1
    return pairs, used


def _prefixes(x: str, y: str) -> Link:
    a, b = x.split("."), y.split(".")
    while a and b and a[-1] == b[-1]:
        del a[-1], b[-1]
    return "".join(f"{part}." for part in a), "".join(f"{part}." for part in b)
