"""Tells what a path that the user gives stands for, if it is more than a file or a folder."""

import os

from tensorcheck.checkpoints.names import saves
from tensorcheck.checkpoints.names.shards import is_index_name
from tensorcheck.errors import ReadError
from tensorcheck.formats import foreign
from tensorcheck.formats.registry import SNIFF_BYTES, folder_format_of, is_checkpoint_name
from tensorcheck.paths import absolute, slashed
from tensorcheck.storage.location import Location


def resolve(location: Location) -> Location:
    """Follows a path into an archive, as `agent.zip/policy.pth`, or to a model of Ollama's, as `models/llama3:8b`.

    Raises ReadError if an archive on the way is damaged.
    """
    if location.name == saves.ORBAX_STEP and location.exists():
        return location.folder
    if not location.is_local or location.exists():
        return location
    above = location.parent
    while above.name and not above.exists():
        above = above.parent
    way = location.way_from(above)
    if ":" in location.name and (above / saves.OLLAMA_MANIFESTS).is_folder():
        from tensorcheck.checkpoints.ollama import manifest_of

        return manifest if (manifest := manifest_of(above, way)).exists() else location
    inner = above
    for step in way.split("/"):
        inner = (as_a_folder(inner) if is_archive(inner) else inner) / step
    return location if inner.is_local else inner


def is_manifest(file: Location) -> bool:
    if not saves.OLLAMA_MODEL.fullmatch(slashed(os.path.dirname(absolute(file.path)))) or not file.exists():
        return False
    from tensorcheck.checkpoints import ollama

    return ollama.is_manifest(file)


def is_archive(file: Location) -> bool:
    """Whether a file that was named is an archive. One that is named as another format is left to its reader."""
    if is_checkpoint_name(file.name) or is_index_name(file.name) or folder_format_of(file.name):
        return False
    if not foreign.container_of(start := file.start(SNIFF_BYTES)):
        return False
    from tensorcheck.formats import containers

    with file.open() as opened:
        return containers.is_archive(opened, start)


def as_a_folder(file: Location) -> Location:
    """Opens an archive. Raises ReadError if it is damaged."""
    from tensorcheck.checkpoints.archive import open_archive

    archive = open_archive(file)
    if archive.flaws:
        raise ReadError(f"the archive around it is damaged; scan {file.path} to see how")
    return Location(archive, file.path)
