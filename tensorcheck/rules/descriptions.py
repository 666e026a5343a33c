"""Compares the documents of two models, for `diff` and `--like`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from tensorcheck.patterns import regex
from tensorcheck.records import Finding, NotChecked, Rule, Severity, TensorReport
from tensorcheck.records.documents import Change, Documents, Settings
from tensorcheck.records.tensors import Tensor
from tensorcheck.rules import roles
from tensorcheck.rules.differences import Names, are_equal, both_sides, differing_keys
from tensorcheck.rules.documents import head_and_embedding
from tensorcheck.rules.tokenizers import compare_tokenizers
from tensorcheck.words import listed

TITLE = "Two models' settings"

SETTINGS_DIFFER = Rule(
    "settings-differ",
    "error",
    "Settings that change what the same weights compute. Those are the model's type, heads, rope, windows, epsilons, "
    "activations and scales, and tying if it changes which head is loaded. So are the preprocessing, the pooling, the "
    "prompts, the labels' order, the decoder's first tokens, and an adapter's method and scale. It is an error in "
    "`diff`, and a warning with `--like`. Other layers, settings or wiring in a Keras model are an error in both. "
    "Other stop tokens, another chat template or a lost `modules.json` are a warning in both, and any other key is a "
    "note. Spellings, dtypes, paths, versions, the quantisation's keys and the defaults that a newer library writes "
    "out do not count.",
    "A conversion or a save lost or changed them. Restore them, or ignore the rule if the change is meant.",
)
FOR_INFORMATION = "They are not known to change what the model computes."
CHANGES_THE_OUTPUT = regex(
    r"(.*\.)?(model_type|.*(rope|rotary|alibi|window|scal(e|ing|ar)|multiplier|softcap).*|\w*eps(ilon)?|\w*act(ivation)?(_fn)?"
    r"|\w*_(heads|layers)|\w*head_dim|layer_types|feed_forward_proj|position_embedding_type|relative_attention_max_distance"
    r"|num_experts_per_tok|norm_topk_prob|scoring_func|topk_\w+|n_group|attention_chunk_size|clip_qkv|use_parallel_residual"
    r"|do_layer_norm_before|(is_)?causal|head_count\w*|expert_(gating_func|weights_norm)|prediction_type|beta_\w+|shift"
    r"|num_train_timesteps|original_max_position_embeddings|shift_factor|latents_(mean|std)|flip_sin_to_cos|freq_shift"
    r"|norm_num_groups|\w*bias|image_size|num_channels)"
)
ROPE_TYPE, TIED = "rope_scaling.rope_type", "tie_word_embeddings"
# These mean the same to every library. The others' sizes and names follow each one's own conventions.
COMMON = regex(
    r"(local_)?rope_theta|rope_scaling\.(rope_type|factor)|norm_eps|sliding_window|num_attention_heads|num_experts_per_tok"
    r"|routed_scaling_factor|\w+_(multiplier|softcapping)"
)
NO_COMMON_ROPE = "by a tensor", "dynamic"  # which only one of the libraries can state
NO_EFFECT: tuple[Any, ...] = None, False, "", [], "absolute", "none"


@dataclass(eq=False, repr=False)
class Comparison:
    """The differences of two descriptions."""

    a: Documents
    b: Documents
    names: Names
    path: str | None
    tensors_of_a: Sequence[Tensor]
    tensors_of_b: Sequence[Tensor]
    statistics: Callable[[Tensor], TensorReport | None]  # of a tensor of `b`

    def run(self, severity: Severity) -> tuple[list[Change], list[Finding | NotChecked]]:
        """Gives the changes, and their findings and gaps. `severity` is that of a setting which changes the output."""
        common = set(self.a.kinds) & set(self.b.kinds)
        changes: list[Change] = []
        if self.a.graph.library and self.b.graph.library:
            changes += _graph_changes(self.a.graph, self.b.graph)
        elif "config" in common:
            changes += *self._settings(severity), *self._stops(), *self._usage(severity)
        if "chat template" in common:
            changes += self._templates()
        findings = list[Finding | NotChecked](self._findings(changes))
        if "tokenizer" in common:
            of_tokenizers, their_findings = compare_tokenizers(self.a, self.b, self.names)
            changes += of_tokenizers
            findings += their_findings
        return changes, findings

    def _settings(self, severity: Severity) -> Iterator[Change]:
        """Compares the configs. Those of two libraries are compared only in what means the same to both."""
        a, b = self.a.settings, self.b.settings
        x, y = _with_defaults(a, b), _with_defaults(b, a)
        keys = list(x | y)
        if {a.library, b.library} == {"transformers", "diffusers"}:
            keys = ["model_type"]
        elif a.library != b.library:
            keys = [key for key in keys if COMMON.fullmatch(key) and _is_a_number_or_name(x.get(key), y.get(key))]
        if x[ROPE_TYPE] != y[ROPE_TYPE]:  # of which the other keys follow
            is_unknown = a.library != b.library and any(own[ROPE_TYPE] in NO_COMMON_ROPE for own in (x, y))
            keys = [key for key in keys if not key.startswith("rope_scaling.") or (key == ROPE_TYPE and not is_unknown)]
        for key in keys:
            if are_equal(x.get(key), y.get(key)) or (a.version != b.version and _was_renamed(key, x, y)):
                continue
            matters = CHANGES_THE_OUTPUT.fullmatch(key) and key != "scheduler.model_type"
            level: Severity | None = severity if matters else "note"
            if key not in x or key not in y:
                level = self._severity_if_one_lacks(key, x.get(key, y.get(key)), key in y, level)
            elif key == TIED and self._tying_matters():
                level = severity
            if level:
                yield Change("setting", key, x.get(key), y.get(key), level)

    def _severity_if_one_lacks(self, key: str, value: Any, is_new: bool, usual: Severity | None) -> Severity | None:
        """Judges a setting that only one side states, which is B if it `is_new`. Its default is unknown."""
        old_version, new_version = self.a.settings.version, self.b.settings.version
        if key == TIED or _has_no_effect(key, value) or (is_new and new_version > old_version):
            return None
        if usual == "note" or key.startswith("rope_scaling."):
            return usual
        if is_new:
            return "warning"
        return "note" if old_version > new_version else usual  # an older library may not know it

    def _usage(self, severity: Severity) -> Iterator[Change]:
        """Compares only what both state, since the defaults depend on the model and on its library's version."""
        for key, a in self.a.usage.items():
            if key in self.b.usage and not are_equal(a, b := self.b.usage[key]):
                yield Change("setting", key, a, b, severity)
        is_of_one_library = self.a.settings.library == self.b.settings.library
        if is_of_one_library and "modules" in self.a.usage and "modules" not in self.b.usage:
            yield Change("setting", "modules", self.a.usage["modules"], None, "warning")  # so it pools by the mean

    def _tying_matters(self) -> bool:
        """Whether two models of which only one is tied get other heads by that."""
        a, b = (any(map(roles.is_head, roles.token_tables(own))) for own in (self.tensors_of_a, self.tensors_of_b))
        tied_has_a_head, untied_has_a_head = (a, b) if self.a.is_tied else (b, a)
        if not untied_has_a_head:
            return self.a.generates_text  # whose head is then random
        if not tied_has_a_head:
            return False  # the tensors' names show it
        found = head_and_embedding(self.tensors_of_b, self.statistics)
        return not found or not found[2]

    def _stops(self) -> Iterator[Change]:
        """Compares the stop tokens. llama.cpp keeps one id of a list, and knows others by their text."""
        a, b = self.a.stops, self.b.stops
        if self.a.settings.library != self.b.settings.library:
            differ = bool(a and b and a.isdisjoint(b))
        else:
            is_a_newer_default = a is None and self.b.settings.version > self.a.settings.version
            differ = (a or None) != (b or None) and not is_a_newer_default
        if differ and (self.a.generates_text or self.b.generates_text):
            yield Change("setting", "eos_token_id", sorted(a or ()), sorted(b or ()), "warning")

    def _templates(self) -> Iterator[Change]:
        """Compares the chat templates. A change shows each from just before the first character that differs."""
        for name, a in self.a.templates.items():
            b = self.b.templates.get(name)
            if b and (a.tree == b.tree or a.fault or b.fault):
                continue
            differences = (place for place, (x, y) in enumerate(zip_longest(a.text, b.text if b else "")) if x != y)
            start = max(next(differences) - 15, 0)
            x, y = (own and "..." * bool(start) + own.text[start : start + 50] + "..." for own in (a, b))
            yield Change("setting", "chat_template" + ("" if name == "default" else f" ({name})"), x, y, "warning")

    def _findings(self, changes: Sequence[Change]) -> Iterator[Finding]:
        for change in changes:
            if change.severity != "note":
                yield SETTINGS_DIFFER.finding(both_sides(change, self.names), self.path, severity=change.severity)
        notes = (change for change in changes if change.severity == "note")
        if others := [change for change in notes if change.name != "vocab_size"]:  # which the tensors' shapes show
            rest = f"; others that differ: {listed([change.name for change in others[1:]])}" if others[1:] else ""
            yield SETTINGS_DIFFER.finding(both_sides(others[0], self.names) + rest, self.path).excused(FOR_INFORMATION)


def _graph_changes(a: Settings, b: Settings) -> Iterator[Change]:
    """Compares the layers of two Keras models. A setting that only one version of Keras writes has its default."""
    for key in differing_keys(a.values, b.values):
        is_a_setting = not key.endswith(("]", ".inputs"))  # and not a layer or its wiring
        is_of_one_version = a.version != b.version and is_a_setting and not (key in a.values and key in b.values)
        x, y = a.values.get(key), b.values.get(key)
        if not is_of_one_version:
            yield Change("setting", key, x, y, "error")
        elif x or y:
            yield Change("setting", key, x, y, "note")


def _with_defaults(own: Settings, other: Settings) -> dict[str, Any]:
    """Fills in what every model takes for a key that is left out. A nested config leaves out its own defaults."""
    values = dict(own.values)
    defaults: dict[str, Any] = {"num_key_value_heads": values.get("num_attention_heads")}
    width, heads = values.get("hidden_size"), values.get("num_attention_heads")
    if type(width) is int and type(heads) is int and heads:
        defaults["head_dim"] = width // heads
    if own.library in ("llama.cpp", other.library) and "text_config.model_type" not in values:
        defaults["rope_theta"] = 10_000.0
    unstated = (key for key in defaults if values.get(key) is None and other.values.get(key) is not None)
    values |= {key: defaults[key] for key in unstated if key == "rope_theta" or defaults[key] == other.values[key]}
    return {ROPE_TYPE: "default"} | values


def _was_renamed(key: str, x: Mapping[str, Any], y: Mapping[str, Any]) -> bool:
    """Whether versions of a library explain a change: a longer name for a nested type, or a count's alias dropped."""
    if key.endswith(".model_type"):
        shorter, longer = sorted((str(own.get(key) or "").lower() for own in (x, y)), key=len)
        return shorter in longer
    ending = key.rpartition("_")[2]
    if ending not in ("layers", "heads") or (key in x and key in y):
        return False
    having, lacking = (x, y) if key in x else (y, x)
    counts = (value for other, value in lacking.items() if other.endswith(ending) and "key_value" not in other)
    return "key_value" not in key and having[key] in counts


def _is_a_number_or_name(*values: Any) -> bool:
    """Whether the values can be compared with GGUF's, which has 0 for what is absent, and lists by layer."""
    return all(value and isinstance(value, int | float | str) for value in values)


def _has_no_effect(key: str, value: Any) -> bool:
    if key.endswith("layer_types") and isinstance(value, list):
        return all(kind == "full_attention" for kind in value)
    return value in NO_EFFECT or (value == 1 and value is not True)
