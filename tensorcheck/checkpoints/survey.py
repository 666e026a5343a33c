"""Judges a folder by what lies in it, above it and below it: which files are its weights, and whether any are lost."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from tensorcheck.checkpoints.documents import check_pipeline_folder
from tensorcheck.checkpoints.documents.files import ConfigFiles
from tensorcheck.checkpoints.group import FileGroup
from tensorcheck.checkpoints.identify import UNFINISHED, Tier, Unread, identify, unfinished
from tensorcheck.checkpoints.names import saves
from tensorcheck.checkpoints.names.shards import is_index_name, stem_of
from tensorcheck.checkpoints.select import SKIPPED, PathTest
from tensorcheck.checkpoints.walk import Folder, Skips, walk
from tensorcheck.formats.foreign import OPTIMIZER_KEYS, names_weights
from tensorcheck.formats.registry import SNIFF_BYTES, folder_format_of, format_of, is_checkpoint_name
from tensorcheck.paths import absolute, slashed
from tensorcheck.records import Finding, NotChecked, Role
from tensorcheck.rules.documents import BAD_CONFIG
from tensorcheck.rules.shards import MISSING_WEIGHTS
from tensorcheck.storage.location import Location
from tensorcheck.words import listed, natural

if TYPE_CHECKING:
    from tensorcheck.checkpoints.trees import TreeFolder

IN_CODE = Unread("in a folder of code", may_be_weights=False)


def survey(
    top: Location, seen: set[Hashable], skips: Skips, ancestors: Sequence["SurveyedFolder"] = ()
) -> Iterator["SurveyedFolder | NotChecked"]:
    """Gives each folder from the top down, and those that cannot be listed. `ancestors` lie above the top."""
    trail = list(ancestors)
    for folder in walk(top, seen, skips):
        if isinstance(folder, NotChecked):
            yield folder
        else:
            del trail[len(ancestors) + folder.depth :]
            trail.append(SurveyedFolder(folder, list(trail)))
            yield trail[-1]


class SurveyedFolder:
    """A folder whose files have been identified. What it `has` is in it, and what it `holds` is in it or below it."""

    def __init__(self, folder: Folder, ancestors: list["SurveyedFolder"]) -> None:
        self.folder, self.ancestors, self.location, self.names = folder, ancestors, folder.location, folder.names
        self.name = self.location.own_name
        parent = ancestors[-1] if ancestors else None
        self.is_code: bool = parent is not None and (parent.is_code or bool(saves.FOLDER_OF_CODE.fullmatch(self.name)))
        self.hub_cache: SurveyedFolder | None = parent and (parent.hub_cache or self._cache_around(parent))
        self.tree: TreeFolder | None = self._as_a_part_of(parent.tree if parent else None)
        own_names = self.name, self.location.at(folder.target or "").name
        self.is_named_as_a_save = any(map(saves.SAVE_FOLDER.fullmatch, own_names))
        self.is_described = not set(saves.DESCRIPTIONS).isdisjoint(self.names)
        self.is_marked = self.is_named_as_a_save or self.is_described

        self.safetensors: list[str] = []  # and their indexes
        self.readable: dict[str, Tier] = {}  # in the other formats
        self.unread: dict[str, Unread] = {}
        self.pickled_state: set[str] = set()  # those of `readable` that a handler of the user's pickled
        self.manifests = manifests_in(folder)  # of Ollama's models
        for name in self._of_no_other():
            self._add(name)
        self.foreign = [  # weights that cannot be read
            name
            for name, file in self.unread.items()
            if (file.is_weights or (file.may_be_weights and self.is_marked)) and _may_be_weights(name)
        ]
        sure = (tier for name, tier in self.readable.items() if self._is_surely_weights(name))
        self.best = Tier.SAFETENSORS if any(map(_may_be_weights, self.safetensors)) else min(sure, default=Tier.UNREAD)
        self._covered: dict[Tier, bool] = {}

    def _cache_around(self, parent: "SurveyedFolder") -> "SurveyedFolder | None":
        """If it holds the Hub's blobs, gives the folder below which lie the links by way of which they are read."""
        if saves.HUB_SHARED_BLOBS in parent.names:
            return self.ancestors[-2:][0]
        return parent if self.name == saves.HUB_BLOBS and (parent.location / "snapshots").exists() else None

    @cached_property
    def _linked_blobs(self) -> set[Location]:
        below = walk(self.location, set(), lambda name, target: name == saves.HUB_BLOBS)
        files = (own.location / name for own in below if isinstance(own, Folder) for name in own.names)
        return {file.real() for file in files if file.is_link()}

    def _as_a_part_of(self, above: "TreeFolder | None") -> "TreeFolder | None":
        if self.is_code or not (above or saves.ORBAX_STEP in self.names or saves.TREE_MARKERS.intersection(self.names)):
            return None
        from tensorcheck.checkpoints.trees import TreeFolder

        return TreeFolder(self.location, self.names, above)

    def _of_no_other(self) -> Iterable[str]:
        """Lists its files, but for those that are read as parts of a tree of arrays or of a model of Ollama's."""
        names, parts = self.tree.own_files() if self.tree else self.names, set(self.manifests)
        if self.ancestors and self.name == saves.OLLAMA_BLOBS and any(map(saves.OLLAMA_BLOB.fullmatch, self.names)):
            from tensorcheck.checkpoints.ollama import blobs_in_use

            parts |= blobs_in_use(self.ancestors[-1].location)
        return (name for name in names if name not in parts) if parts else names

    @cached_property
    def _finished_weights(self) -> set[str]:
        names = (name for name in self.names if is_checkpoint_name(name) and _may_be_weights(name))
        return {name for name in names if not saves.TEMPORARY.fullmatch(name)}

    def _is_an_extra(self, temporary: str) -> bool:
        """Whether weights of a temporary name lie beside a finished model, and stand for none of its files."""
        if twin := saves.FINISHED_NAME.fullmatch(temporary):
            stems = map(stem_of, self._finished_weights)
            return twin[1] not in self.names and any(map(saves.USUAL_STEM.fullmatch, stems))
        return bool(self._finished_weights)

    def _add(self, name: str) -> None:
        file = self.location / name
        if self.is_code and not _has_a_telling_name(name):
            # git keeps copies of the work tree's files under their hashes.
            if not saves.GIT_OBJECT.fullmatch(name) and isinstance(identify(file), Tier):
                self.unread[name] = IN_CODE
            return
        if self.hub_cache and not _has_a_telling_name(name):
            if file.real() not in self.hub_cache._linked_blobs and identify(file) is not None:
                self.unread[name] = Unread("a blob to which no link was found", may_be_weights=False)
            return
        found = self.tree.identify(file) if self.tree else identify(file)
        if isinstance(found, Tier) and saves.TEMPORARY.fullmatch(name) and not self._is_an_extra(name):
            found = unfinished(name)  # no loader opens it, however whole it is
        if found is Tier.SAFETENSORS:
            self.safetensors.append(name)
        elif self.is_code:
            is_a_list_of_paths = name.endswith(".pth") and not format_of(file.start(SNIFF_BYTES))
            if found is not None and not is_a_list_of_paths:
                self.unread[name] = IN_CODE
        elif self.tree and self.tree.is_custom_pickle(name, found):
            self.readable[name] = Tier.EXPORT
            self.pickled_state.add(name)
        elif isinstance(found, Unread):
            self.unread[name] = found
        elif isinstance(found, Tier):
            self.readable[name] = found

    @property
    def has_any_weights(self) -> bool:
        return bool(self.safetensors) or self._has_other_weights

    @property
    def _has_other_weights(self) -> bool:
        return bool(self.foreign or self.manifests) or Role.WEIGHTS in self.roles.values()

    @cached_property
    def roles(self) -> dict[str, Role]:
        """Says what each file that can be read is for, but for safetensors, which are all taken for weights."""
        return {name: self._role_of(name) for name in self.readable}

    def _role_of(self, name: str) -> Role:
        if self._is_state(name):
            return Role.STATE
        if self._may_be_data(name) and not self._is_of_plain_arrays:
            return Role.STATE if self.tree and self.tree.is_in_a_custom_item else Role.DATA
        return Role.COPY if self._is_covered(self.readable[name]) else Role.WEIGHTS

    def _may_be_data(self, name: str) -> bool:
        if not saves.DATA.fullmatch(name) or self.readable[name] is Tier.PYTORCH:
            return False
        is_hdf5 = self.readable[name] is Tier.OTHER_FRAMEWORK
        return not (is_hdf5 and names_weights((self.location / name).start(SNIFF_BYTES)))

    def _is_state(self, name: str) -> bool:
        """Whether a file is training state. A format that is a folder goes by that name, and `opt` by its keys."""
        if folder_format_of(name):
            return saves.is_training_state(self.name)
        if saves.OPTIMIZER_OR_MODEL.fullmatch(name):
            return bool(OPTIMIZER_KEYS.search((self.location / name).start(SNIFF_BYTES)))
        return name in self.pickled_state or not _may_be_weights(name)

    def _is_surely_weights(self, name: str) -> bool:
        return bool(saves.SURELY_WEIGHTS.fullmatch(name)) and not self._is_state(name)

    @cached_property
    def _is_of_plain_arrays(self) -> bool:
        """Whether nothing here or nearby has a better claim to be the weights than arrays of any name."""
        archives = [name for name in self.readable if not name.lower().endswith(".npy") and _may_be_weights(name)]
        has_unread = any(file.may_be_weights for file in self.unread.values())
        has_others = self.safetensors or has_unread or Tier.PYTORCH in self.readable.values()
        if self.is_described or has_others or not all(map(saves.DATA.fullmatch, archives)):
            return False
        surroundings = self.ancestors[-1:] if self.is_named_as_a_save else self.ancestors[:1]
        return all(folder._best_held >= Tier.EXPORT for folder in (self, *surroundings))

    def _is_covered(self, tier: Tier) -> bool:
        """Whether its files of this tier belong to a checkpoint that has weights of an earlier one, as `onnx/` does."""
        if tier not in self._covered:
            self._covered[tier] = self.best < tier or (not self._stands_alone and self._best_around(tier) < tier)
        return self._covered[tier]

    @property
    def _stands_alone(self) -> bool:
        """Whether it is the folder of a model or a save, whose weights are its own."""
        is_a_part = saves.PIPELINE_INDEX in self.names or saves.FOLDER_OF_EXPORTS.fullmatch(self.name)
        is_loaded = any(map(saves.LOADED_AS_A_MODEL.fullmatch, (*self.foreign, *self.readable)))
        return is_loaded or (self.is_marked and not is_a_part)

    def _best_around(self, tier: Tier) -> Tier:
        """Gives the best tier below it, or in the nearest folder above it that is a checkpoint.

        The models in a store's subfolders say nothing of a file beside them that is no export of theirs.
        """
        around = (folder for folder in reversed(self.ancestors) if folder.best < Tier.UNREAD or folder._is_a_save)
        owner = self if self._is_a_save else next(around, self)
        if tier > Tier.EXPORT and owner is self and not self.is_marked:
            return Tier.UNREAD
        return min(self._best_held, owner._best_held)

    def _within(self) -> Iterator["SurveyedFolder | NotChecked"]:
        above = {ancestor.folder.identity for ancestor in self.ancestors}
        return survey(self.location, above, self._disowns, self.ancestors)

    def _disowns(self, name: str, target: str | None) -> bool:
        """Whether a subfolder is another save, whose weights do not count for this adapter or save."""
        if saves.ADAPTER_CONFIG in self.names:
            return bool(target or saves.SAVE_FOLDER.fullmatch(name))
        return self.is_named_as_a_save and bool(saves.SAVE_FOLDER.fullmatch(self.location.at(target or "").name))

    @cached_property
    def _best_held(self) -> Tier:
        best = self.best
        folders = (folder for folder in self._within() if isinstance(folder, SurveyedFolder))
        while best is not Tier.SAFETENSORS and (folder := next(folders, None)):
            best = min(best, folder.best)
        return best

    @cached_property
    def _holds_any(self) -> bool:
        folders = (folder for folder in self._within() if isinstance(folder, SurveyedFolder))
        return self._best_held < Tier.UNREAD or any(folder._has_other_weights for folder in folders)

    @property
    def _is_a_save(self) -> bool:
        """Whether it must hold weights. A pipeline that has none at all is a set of configs, and meant so."""
        if self.ancestors and saves.PIPELINE_INDEX in self.ancestors[-1].names:
            return saves.CONFIG in self.names and self.ancestors[-1]._holds_any
        is_marked = self.is_named_as_a_save or any(map(saves.SAVE_MARKER.fullmatch, self.names))
        return (is_marked or bool(saves.ORBAX_DRAFT.fullmatch(self.name))) and not self.is_code

    def what_is_lacking(self, leaves_out: PathTest) -> tuple[list[FileGroup], list[NotChecked]]:
        """Gives the checkpoints that have no file to read, and lists the files that are not read."""
        skipped = {name for name in self.unread if leaves_out((self.location / name).path)}
        missed = [name for name in self._only_unread() if name not in skipped]
        gaps = self.tree.gaps() if self.tree else []
        for name in sorted(self.unread.keys() - missed[:3], key=natural):  # those three are named below
            reason = SKIPPED if name in skipped else f"it is {self.unread[name].kind}, which is not read"
            gaps.append(NotChecked(path=(self.location / name).path, reason=reason, blocking=False))
        if missed:
            described = listed([f"{name} ({self.unread[name].kind})" for name in missed])
            may_have_none = self.tree and self.tree.is_in_a_custom_item
            subject = "its handler may keep weights" if may_have_none else "its weights are only"
            reason = f"{subject} in files that are not read: {described}"
            gap = NotChecked(path=self.location.path, reason=reason, blocking=True)
            are_unfinished = all(self.unread[name].kind == UNFINISHED for name in missed)
            is_lost = are_unfinished and self.is_marked and not self._has_more_than_state
            problem = f"Weights never got their final name, so no loader opens them: {listed(missed)}"
            findings = (MISSING_WEIGHTS.finding(problem, self.location.path),) if is_lost else ()
            return [FileGroup(self.location, findings=findings, not_checked=(gap,))], gaps
        without_weights = list(self._without_weights())
        if not without_weights and self._is_a_model_without_weights:
            reason = f"its {saves.CONFIG} describes a model whose weights are not here"
            gaps.append(NotChecked(path=self.location.path, reason=reason, blocking=False))
        return [*self._absent_components(), *self._broken_documents(), *without_weights], gaps

    def _only_unread(self) -> list[str]:
        """Lists its files that cannot be read, and whose weights are in none that can."""
        parent = self.ancestors[-1] if self.ancestors else None
        if parent and parent.name.startswith(saves.HUB_MODEL) and not parent._holds_any:
            return list(self.unread)
        of_an_item = [name for name, file in self.unread.items() if self.tree and self.tree.may_hold_weights(file)]
        if of_an_item:
            return of_an_item
        if self.foreign and not self._is_covered(Tier.UNREAD):
            return self.foreign
        return [name for name in self.foreign if self._is_awaited(name)]

    def _is_awaited(self, name: str) -> bool:
        """Whether an unfinished file is to become one that is absent."""
        twin = saves.FINISHED_NAME.fullmatch(name)
        is_absent = twin is not None and is_checkpoint_name(twin[1]) and twin[1] not in self.names
        return is_absent and self.unread[name].kind == UNFINISHED

    @property
    def _has_more_than_state(self) -> bool:
        return any(map(_may_be_weights, self.safetensors)) or any(role != Role.STATE for role in self.roles.values())

    @cached_property
    def _is_a_model_without_weights(self) -> bool:
        """Whether it has the config of a model, and no weights in it or below it but those of earlier saves."""
        if saves.CONFIG not in self.names or self.is_code or self.has_any_weights or self._has_more_than_state:
            return False
        if saves.KEYS_OF_A_MODEL.isdisjoint(ConfigFiles(self.location).json(saves.CONFIG)):
            return False
        above = {ancestor.folder.identity for ancestor in self.ancestors}
        own = survey(self.location, above, lambda name, target: saves.SAVE_FOLDER.fullmatch(name), self.ancestors)
        return not any(isinstance(folder, SurveyedFolder) and folder.has_any_weights for folder in own)

    @property
    def _were_weights_due(self) -> bool:
        """Whether a trainer or a killed writer has been in a model's folder. Its configs alone may be meant so."""
        if not self._is_a_model_without_weights or self._holds_any or saves.HUB_MODEL in absolute(self.location.path):
            return False
        names = (name for folder in self._within() if isinstance(folder, SurveyedFolder) for name in folder.names)
        return Role.STATE in self.roles.values() or any(map(saves.INTERRUPTED.fullmatch, names))

    def _without_weights(self) -> Iterator[FileGroup]:
        is_due = self._is_a_save or self._were_weights_due
        if is_due and not self._holds_any and not any(isinstance(item, NotChecked) for item in self._within()):
            rest = f"only {listed(self.names)}" if self.names else "and no other files"
            finding = MISSING_WEIGHTS.finding(f"The folder holds no weights, {rest}", self.location.path)
            yield FileGroup(self.location, findings=(finding,))

    def _broken_documents(self) -> Iterator[FileGroup]:
        """Checks those of a pipeline's folder that has no weights. Any others are read with their weights."""
        is_of_a_pipeline = any(saves.PIPELINE_INDEX in folder.names for folder in (self, *self.ancestors[-1:]))
        if is_of_a_pipeline and (saves.PIPELINE_INDEX in self.names or not (self.safetensors or self.readable)):
            files = check_pipeline_folder(self.location, self.names)
            if files.findings or files.gaps:
                yield FileGroup(self.location, findings=tuple(files.findings), not_checked=tuple(files.gaps))

    def _absent_components(self) -> Iterator[FileGroup]:
        if saves.PIPELINE_INDEX not in self.names or not self._holds_any:
            return
        for name, kind in ConfigFiles(self.location).json(saves.PIPELINE_INDEX).items():
            is_a_component = isinstance(kind, list) and list(map(type, kind)) == [str, str] and name.isidentifier()
            if is_a_component and (finding := _what_it_lacks(self.location / name, kind[1])):
                yield FileGroup(self.location / name, findings=(finding,))


def manifests_in(folder: Folder) -> list[str]:
    """Names the files of a folder that are manifests in Ollama's store."""
    if not folder.names or not saves.OLLAMA_MODEL.fullmatch(slashed(absolute(folder.location.path))):
        return []
    from tensorcheck.checkpoints.ollama import is_manifest

    return [name for name in folder.names if is_manifest(folder.location / name)]


def _what_it_lacks(component: Location, kind: str) -> Finding | None:
    """Reports a component of the class `kind` that has no config, or that is absent and not optional."""
    named = f"{saves.PIPELINE_INDEX} names this component"
    if not component.exists():
        finding = MISSING_WEIGHTS.finding(f"{named}, and its folder is absent", component.path)
        return None if component.name in saves.OPTIONAL_COMPONENTS else finding
    configs = next((names for word, names in saves.COMPONENT_CONFIGS.items() if word in kind), (saves.CONFIG,))
    if component.is_folder() and not any((component / name).exists() for name in configs):
        return BAD_CONFIG.finding(f"{named}, and it has no {configs[0]}", (component / configs[0]).path)
    return None


def _may_be_weights(name: str) -> bool:
    return not saves.TRAINING_STATE.fullmatch(name.removeprefix("."))  # as rsync hides a file that it writes


def _has_a_telling_name(name: str) -> bool:
    patterns = saves.OTHER_FORMAT, saves.UNFINISHED
    is_known = is_checkpoint_name(name) or is_index_name(name) or name in saves.TREE_MARKERS
    return is_known or any(pattern.fullmatch(name) for pattern in patterns)
