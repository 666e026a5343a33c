"""The rule that a save must hold what the saves before it hold."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tensorcheck.records import Finding, Rule
from tensorcheck.records.documents import TRAINER_STATE
from tensorcheck.words import listed

TITLE = "The saves of a run"

INCOMPLETE_SAVE = Rule(
    "incomplete-save",
    "error",
    "A save that was not finished. It lacks a file that the earlier saves have, has a file that is cut short, or still "
    "has a temporary name such as `tmp-checkpoint-200`. Weights, training state and configs count. These are fine: "
    "older saves whose training state was deleted to free space, exported models, and runs that save only the model.",
    "The run was killed, or its disk filled up, while it was saving. Resume from the last good checkpoint, and delete "
    "this one, since a trainer resumes from the newest.",
    is_damage=True,
)

Files = Mapping[str, Sequence[str]]  # names, by their kind; each rank may have one of a kind


class SaveContents(NamedTuple):
    """What a save holds."""

    path: str
    moment: object  # which is equal for the saves of one step, and None for one that is not named after a step
    models: Files
    state: Files  # with the configs
    cut: Sequence[str] = ()
    is_temporary: bool = False
    is_a_trainers: bool = False  # so that it must have the closing file


def lacking(have: Files, want: Files) -> list[str]:
    """Names the absent files of each kind of which there are fewer than are wanted."""
    short = (kind for kind, names in want.items() if len(have.get(kind, ())) < len(names))
    return [name for kind in short for name in want[kind] if name not in have.get(kind, ())]


def incomplete_saves(saves: Sequence[SaveContents]) -> Iterator[Finding | None]:
    """Gives a finding or None for each save. One that is not named after a step may be an export, and hold less."""
    numbered = [save for save in saves if save.moment is not None]
    models: Files | None = None  # that all whole saves so far have
    state: Files = {}  # of the latest whole one
    seen = 0
    for save in saves:
        problem = _flaw(save)
        if save.moment is not None:
            seen += 1
            lost = _lost(save, models or {}, state, numbered[seen:])
            if models is None and save.is_a_trainers and save is numbered[-1] and TRAINER_STATE not in save.state:
                problem = problem or f"It lacks {TRAINER_STATE}, which Trainer writes last"
            elif lost and not any(_is_whole_twin(save, other, state) for other in numbered):
                problem = problem or f"It lacks {listed(lost)}, which the saves before it have"
            elif not problem and not lost and save.models:
                models = {kind: names for kind, names in save.models.items() if models is None or kind in models}
                state = state if lacking(save.state, state) else save.state
        yield INCOMPLETE_SAVE.finding(problem, save.path) if problem else None


def _flaw(save: SaveContents) -> str | None:
    if save.is_temporary:
        return "It still has the temporary name that it was written under"
    return f"{listed(save.cut)} {'is' if len(save.cut) == 1 else 'are'} cut short" if save.cut else None


def _lost(save: SaveContents, models: Files, state: Files, later: Sequence[SaveContents]) -> list[str]:
    """Names the files that a save should have and lacks.

    Training state that a later save has again was thinned out, and a model that no later save has was given up.
    """
    lost_models = lacking(save.models, models) if save.models else []
    lost_state = lacking(save.state, state)
    if lost_models and later and all(lacking(other.models, models) for other in later):
        lost_models = []
    if lost_state and TRAINER_STATE not in lost_state and any(not lacking(other.state, state) for other in later):
        lost_state = []
    return lost_models + lost_state


def _is_whole_twin(save: SaveContents, other: SaveContents, state: Files) -> bool:
    """Whether the other is a whole save of the same step, beside which this one is an export."""
    is_whole = not lacking(other.state, state) and len(other.models) >= len(save.models) and not other.is_temporary
    return other is not save and other.moment == save.moment and is_whole
