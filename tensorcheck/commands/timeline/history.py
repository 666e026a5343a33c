"""Follows the weights of a run from save to save."""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import compress, repeat
from typing import NamedTuple

from tensorcheck.commands.timeline.order import PlacedSave
from tensorcheck.commands.timeline.reading import UNREAD, ModelNorms
from tensorcheck.records import Finding, Suppressed
from tensorcheck.rules import growth
from tensorcheck.rules.catalog import each_save
from tensorcheck.rules.contexts import Save, Trend
from tensorcheck.rules.growth import BLOW_UP, Rise
from tensorcheck.rules.losses import Curve
from tensorcheck.rules.policy import Policy

WeightKey = tuple[str, bool]  # a weight's name, and whether it is FP8, which can be compared only with its like
Streaks = dict[WeightKey, list[Rise]]  # of the norms that have multiplied at each of the latest saves


class Track:
    """One of the models that each save holds, such as `unet` or `ema`."""

    def __init__(self, role: str) -> None:
        self.role = role
        self.shapes: dict[str, tuple[int, ...]] = {}  # at the latest save that had no error
        self.first: dict[WeightKey, float] = {}  # of each weight's norms
        self.latest: dict[WeightKey, float] = {}
        self.streaks: Streaks = {}
        self.placed: PlacedSave | None = None  # the save at which the streaks end

    def likeness(self, model: ModelNorms) -> float:
        """The share of its weights that a model has."""
        return sum(weight.name in self.shapes for weight in model.weights) / max(len(self.shapes), 1)

    def trends(self, model: ModelNorms) -> dict[WeightKey, Trend]:
        """Gives one for each weight whose norm is known and finite."""
        keys = [(name, tensor.dtype.bits <= 8) for name, tensor in model.weights]
        tensors, norms = (weight.tensor for weight in model.weights), model.norms
        firsts, latest = map(self.first.get, keys, norms), map(self.latest.get, keys, norms)
        trends = map(tuple.__new__, repeat(Trend), zip(tensors, model.paths, firsts, latest, norms, strict=True))
        return dict(compress(zip(keys, trends, strict=True), [UNREAD < norm < math.inf for norm in norms]))

    def streaks_with(self, trends: Mapping[WeightKey, Trend], placed: PlacedSave, at: int, policy: Policy) -> Streaks:
        """Gives the streaks that a save begins or continues. `at` is its place in the run."""
        least_pace, steps = growth.pace(growth.least_factor(policy)), _steps_between(self.placed, placed)
        streaks: Streaks = {}
        for key, trend in trends.items():
            if trend.now > least_pace * trend.before and growth.has_multiplied(trend, policy):
                rise, earlier = Rise(trend, at, steps), self.streaks.get(key)
                streaks[key] = [*earlier, rise] if earlier and rise.speeds_up(earlier[-1], policy) else [rise]
        return streaks

    def learn(
        self, trends: Mapping[WeightKey, Trend], streaks: Streaks, failed: Container[object], placed: PlacedSave
    ) -> None:
        """Remembers the norms of a save. One that has no place in the order only fills gaps.

        A tensor that has `failed` is held to the norm that it had before.
        """
        norms = {key: trend.before if trend.tensor.name in failed else trend.now for key, trend in trends.items()}
        self.first = norms | self.first
        if placed.key is None:
            self.latest = norms | self.latest
            return
        self.latest |= norms
        if trends and (not self.placed or self.placed.key != placed.key):  # or else it is a copy, as `last.ckpt` is
            self.streaks = {key: streak for key, streak in streaks.items() if trends[key].tensor.name not in failed}
            self.placed = placed


def _steps_between(earlier: PlacedSave | None, later: PlacedSave) -> range | None:
    if not earlier or earlier.step is None or later.step is None or later.step <= earlier.step:
        return None
    return range(earlier.step, later.step)


class HistoryEntry(NamedTuple):
    """What comparing a save with those before it has found."""

    placed: PlacedSave
    tracks: Sequence[Track]  # one for each of its models
    findings: list[Finding]  # to which a later save may add
    suppressed: Sequence[Suppressed]
    culprits: list[tuple[Track, str]]

    @property
    def models(self) -> Iterator[tuple[Track, ModelNorms]]:
        return zip(self.tracks, self.placed.reading.models, strict=True)


class History:
    """Compares each save with those before it, in the order in which they are added."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.entries: list[HistoryEntry] = []
        self.tracks: dict[str, Track] = {}  # by each role that they have had
        self.curve = Curve(policy.everywhere)

    def add(self, placed: PlacedSave, compares: bool) -> None:
        """Adds the next save. Unless it `compares`, the order is in doubt, and each save stands by itself."""
        reading, tracks = placed.reading, self.tracks_for(placed)
        found: list[Finding] = []
        suppressed: list[Suppressed] = []
        culprits: list[tuple[Track, str]] = []
        for track, model in zip(tracks, reading.models, strict=True):
            trends = track.trends(model)
            streaks = track.streaks_with(trends, placed, len(self.entries), self.policy)
            runaways = {key: streak for key, streak in streaks.items() if streak[-1].outruns_a_warm_up}
            trends |= {key: trends[key]._replace(before=streak[0].trend.before) for key, streak in runaways.items()}
            shapes = {weight.name: weight.tensor.shape for weight in model.weights}
            earlier = track.shapes if reading.is_clean else {}
            subject = Save(reading.save.path, list(trends.values()), shapes, earlier, self.policy)
            findings, dropped = self.policy.judge(f for check in each_save if compares for f in check(subject))
            failed = {finding.tensor for finding in findings if self.policy.fails_on(finding)}
            track.learn(trends, streaks, failed, placed)
            if reading.is_clean and (placed.key is not None or not track.shapes):
                track.shapes = shapes
            culprits += ((track, name) for name in model.culprits)
            culprits += ((track, weight.name) for weight in model.weights if failed and weight.tensor.name in failed)
            found += self.trace_back(track, runaways, findings)
            suppressed += dropped
        for entry in reading.log:
            if not self.curve.log or entry.step > self.curve.log[-1].step:
                self.curve.add(entry)
        self.entries.append(HistoryEntry(placed, tracks, found, suppressed, culprits))

    def trace_back(self, track: Track, streaks: Streaks, findings: Sequence[Finding]) -> list[Finding]:
        """Fails the saves in which a norm that has now blown up was already multiplying, and says how many it took."""
        longer = ((name, streak) for (name, _), streak in streaks.items() if len(streak) > 1)
        by_tensor = {streak[-1].trend.tensor.name: (name, streak) for name, streak in longer}
        traced = list(findings)
        for place, finding in enumerate(findings):
            if finding.rule == BLOW_UP.name and finding.tensor in by_tensor:
                name, streak = by_tensor[finding.tensor]
                traced[place] = growth.over_saves(finding, len(streak))
                for rise in streak[:-1] if self.policy.fails_on(finding) else ():
                    entry = self.entries[rise.save]
                    if (track, name) not in entry.culprits:
                        entry.findings.append(growth.on_the_way(finding, rise.trend))
                        entry.culprits.append((track, name))
        return traced

    def growing_since(self) -> set[int]:
        """Gives the steps of the saves at which norms began to multiply, if the next saves may yet fail them."""
        rises = (streak[0] for track in self.tracks.values() for streak in track.streaks.values())
        places = {rise.save for rise in rises if not growth.must_grow(rise.trend, self.policy)}
        return {self.entries[place].placed.step or 0 for place in places}

    def tracks_for(self, placed: PlacedSave) -> list[Track]:
        """Gives each model's track. One in a new role takes over a free track that has its weights."""
        models = placed.reading.models
        taken = {self.tracks[model.role] for model in models if model.role in self.tracks}
        if placed.is_numbered:  # the models of one step lie side by side
            peers = (
                entry for entry in self.entries[-8:] if entry.placed.is_numbered and entry.placed.key == placed.key
            )
            taken |= {track for entry in peers for track in entry.tracks}
        for model in models:
            if model.role not in self.tracks:
                free = [track for track in dict.fromkeys(self.tracks.values()) if track not in taken]
                track = max(free, key=lambda track: track.likeness(model), default=None)
                is_the_only_one = len(free) == len(models) == 1 and not taken and placed.is_numbered
                if not track or not (is_the_only_one or track.likeness(model) > 0.5):
                    track = Track(model.role)
                taken.add(self.tracks.setdefault(model.role, track))
        return [self.tracks[model.role] for model in models]

    def went_first(self, at: int) -> dict[str, list[float | None]]:
        """Gives the norms of the tensors that failed in a save, with the one that had grown fastest on top."""
        bad = self.entries[at]
        norms: dict[tuple[Track, str], list[float | None]] = {key: [None] * len(self.entries) for key in bad.culprits}
        for place, entry in enumerate(self.entries if norms else ()):
            for track, model in entry.models:
                for weight, norm in zip(model.weights, model.norms, strict=True):
                    if (track, weight.name) in norms and norm != UNREAD:
                        norms[track, weight.name][place] = norm
        has_parts = any(len(entry.tracks) > 1 for entry in self.entries)
        labelled = {_label(track, name, has_parts): some for (track, name), some in norms.items()}
        labelled |= {name: [None] * len(self.entries) for name in bad.placed.reading.culprits}
        return dict(sorted(labelled.items(), key=lambda item: _growth(item[1][: at + 1]), reverse=True))


def _label(track: Track, name: str, has_parts: bool) -> str:
    return "/".join(filter(None, (track.role if has_parts or not name else "", name))) or "array"


def _growth(norms: Sequence[float | None]) -> float:
    """Divides the last finite norm by the one before. Where all turn NaN at once, this tells which led the way."""
    finite = [norm for norm in norms if norm and norm < math.inf]
    return finite[-1] / finite[-2] if len(finite) > 1 else 1
