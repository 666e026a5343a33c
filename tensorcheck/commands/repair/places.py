"""What `repair` copies, and where it refuses to write."""

import os
import pathlib
import posixpath
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tensorcheck import system
from tensorcheck.checkpoints.names.seals import is_seal_name, seal_of_file
from tensorcheck.checkpoints.names.shards import is_index_name
from tensorcheck.checkpoints.seals import find_sealed
from tensorcheck.errors import ReadError, TensorcheckError
from tensorcheck.formats.registry import format_named
from tensorcheck.paths import below, join
from tensorcheck.storage.files import LOCAL, MAX_NAME, same_file
from tensorcheck.storage.location import Location, locate
from tensorcheck.storage.urls import hub_hint
from tensorcheck.words import listed


class InputTree(NamedTuple):
    """A file, or a folder with all below it. Names are paths relative to `folder`."""

    location: Location
    is_folder: bool
    folders: list[str]
    files: list[str]  # among them the links to files, and those that lead nowhere
    links: dict[str, str]  # to folders of the tree, each with that folder's name

    @property
    def path(self) -> str:
        return self.location.path

    def at(self, name: str) -> Location:
        return self.location.at(self.path_of(name))

    @property
    def folder(self) -> str:
        return self.path if self.is_folder else os.path.dirname(self.path)

    def path_of(self, name: str) -> str:
        return join(self.folder, name)


@contextmanager
def errors_at(path: str) -> Iterator[None]:
    """Makes a ReadError name the file that was being read."""
    try:
        yield
    except ReadError as error:
        raise error.at(path) from None


def tree_at(given: str) -> InputTree:
    """Lists the input. A file that is gone is accepted if a seal knows it, since SOURCE may bring it back."""
    location = locate(given)
    path = location.path
    if not location.is_folder():
        if not location.exists() and not (location.is_local and find_sealed(location)):
            raise ReadError(f"no such file or folder{hub_hint(path)}").at(path)
        if is_index_name(os.path.basename(path)):
            raise TensorcheckError(f"{path} is an index; name its folder, so that the shards are copied too")
        return InputTree(location, False, [], [os.path.basename(path)], {})
    tree, pending = InputTree(location, True, [], [], {}), [""]
    top, met = location.real().path, dict[Hashable, str]()
    while pending:
        name = pending.pop()
        with errors_at(tree.path_of(name)):
            listing = (tree.at(name) if name else location).listing()
        if met.setdefault(listing.identity, name) != name:
            tree.links[name] = met[listing.identity]
            continue
        tree.folders.append(name)
        tree.files.extend(posixpath.join(name, file) for file in sorted(listing.files))
        for child, target in listing.folders.items():
            if target and _is_within(target, top):
                tree.links[posixpath.join(name, child)] = below(target, top)
            else:
                pending.append(posixpath.join(name, child))
    return tree


def is_in_an_archive(path: str) -> bool:
    """Whether a local path leads through a file, as that of an archive's member does."""
    return any(map(os.path.isfile, pathlib.Path(path).parents))


def target_for(tree: InputTree, typed: str) -> str:
    return typed.rstrip(os.sep) if tree.is_folder or os.path.isdir(typed) else typed


def check_target(tree: InputTree, source: str | None, target: str, force: bool) -> None:
    """Raises unless the target can be written without touching the input, the source or unrelated work."""
    if not os.path.basename(target) or os.path.basename(target) in (os.curdir, os.pardir):
        raise TensorcheckError(f"will not replace {target}; give the name of the copy")
    _check_outside(tree, target)
    exists = os.path.lexists(target)
    if source is not None and locate(source).is_local and exists:
        is_a_part = os.path.isdir(source) and _is_within(_place(target), system.real_path(source))
        if is_a_part or same_file(source, target) or _leads_through(source, _place(target)):
            raise TensorcheckError(f"will not write {target}, as that would change SOURCE")
    named, own = format_named(target), format_named(tree.path)
    if not tree.is_folder and named and own and named is not own:
        raise TensorcheckError(f"{target} is named as {named.name}, but the copy stays {own.name}")
    seal = seal_of_file(target)
    if not tree.is_folder and os.path.lexists(seal):
        if not force:
            raise TensorcheckError(f"{seal} exists; give another name, or --force to replace the file that it seals")
        if tree.location.is_local and _leads_through(seal_of_file(tree.path), _place(seal)):
            raise TensorcheckError(f"will not replace {seal}, which is the input's seal")
    if exists:
        _check_replaceable(tree, target, force)
    if exists and source is None:  # which may bring files that the input lacks
        names = {*tree.folders, *tree.links, *tree.files}
        check_nothing_is_lost(target, lambda name: name in names or is_index_name(os.path.basename(name)))


def check_nothing_is_lost(target: str, is_in_the_copy: Callable[[str], bool]) -> None:
    """Raises if a folder that is to be replaced has more, at any depth, than the copy and the seals of its files."""
    if system.is_link(target) or not LOCAL.is_folder(target):
        return
    lost, top = list[str](), system.reachable(target, MAX_NAME)
    for folder, folders, files in os.walk(top, onerror=_refuse_unlisted):
        names = {name: below(os.path.join(folder, name), top) for name in (*folders, *files)}
        lost += (way for name, way in names.items() if not is_in_the_copy(way) and not is_seal_name(name))
        folders[:] = (name for name in folders if is_in_the_copy(names[name]))
    if lost:
        raise TensorcheckError(f"will not replace {target}, which has what the input lacks: {listed(sorted(lost))}")


def _refuse_unlisted(error: OSError) -> None:
    raise TensorcheckError(f"will not replace {error.filename}, which cannot be listed")


def check_report(tree: InputTree, target: str, report: str) -> None:
    _check_outside(tree, report)
    if _is_within(system.real_path(report), system.real_path(target)) and tree.is_folder:
        raise TensorcheckError(f"will not write the report inside {target}, which is to appear in one step")


def _check_outside(tree: InputTree, target: str) -> None:
    """Raises if writing the target would change the tree, by whatever link."""
    if not tree.location.is_local:
        return
    places = _place(target), system.real_path(target)
    paths = [tree.path, *map(tree.path_of, (*tree.folders, *tree.files))]
    exists = os.path.lexists(target)
    if exists and any(same_file(path, target) or _leads_through(path, places[0]) for path in paths):
        raise TensorcheckError(f"will not write over the input, {target}; give another name")
    tops = {system.real_path(tree.path_of(name)) for name in tree.folders}
    if any(_is_within(place, top) for place in places for top in tops):
        raise TensorcheckError(f"will not write {target} inside the input, {tree.path}")


def _check_replaceable(tree: InputTree, target: str, force: bool) -> None:
    is_folder = os.path.isdir(target)
    if is_folder and not tree.is_folder:
        raise TensorcheckError(f"{target} is a folder; the copy of a file needs the name of a file")
    if not force:
        raise TensorcheckError(f"{target} exists; give another name, or --force to replace it")
    if system.is_link(target):
        return
    if not is_folder and (tree.is_folder or not os.path.isfile(target)):
        raise TensorcheckError(f"will not write a {'folder' if tree.is_folder else 'file'} over {target}")
    if is_folder and _leads_through(os.curdir, _place(target)):
        raise TensorcheckError(f"will not replace {target}, which holds the working directory")


def _place(path: str) -> str:
    """Gives the real path of a name itself, which may be a link."""
    folder, name = os.path.split(path)
    return os.path.join(system.real_path(folder), name)


def _leads_through(path: str, place: str) -> bool:
    """Whether the path would lead elsewhere if what lies at a real place were replaced."""
    return any(_is_within(step, place) for step in (system.real_path(path), *_links_on(path, set())))


def _links_on(path: str, met: set[str]) -> Iterator[str]:
    while os.path.dirname(path) != path:
        if system.is_link(path) and (link := _place(path)) not in met:
            met.add(link)
            yield link
            yield from _links_on(os.path.join(os.path.dirname(link), os.readlink(link)), met)
        path = os.path.dirname(path)


def _is_within(path: str, folder: str) -> bool:
    return os.path.normcase(join(path, "")).startswith(os.path.normcase(join(folder, "")))
