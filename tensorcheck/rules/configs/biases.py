"""Holds the layers' biases to the keys that switch them on and off."""

from collections.abc import Iterator

from tensorcheck.patterns import regex
from tensorcheck.records import Finding
from tensorcheck.rules.configs.attention import PROJECTIONS
from tensorcheck.rules.configs.fit import CONFIG_MISMATCH, Fit
from tensorcheck.rules.configs.mlps import DOWN
from tensorcheck.words import spelled

VALUES = PROJECTIONS["v"], PROJECTIONS["qkv"], regex(r".*\.(kv_a_proj_with_mqa|Wqkv)\.weight")
# Each key, with the matrices that have a bias if it is set.
SWITCHES = {"attention_bias": VALUES, "qkv_bias": VALUES, "mlp_bias": (DOWN,)}
# These build their attention in one way, whatever `attention_bias` says. Fine-tunes of Qwen2 often carry Llama's key.
UNSWITCHED = "qwen2", "granite_speech"


def biases(fit: Fit) -> Iterator[Finding]:
    """Finds biases that the loader would drop, or would make up. GPTQ may store zeros for those that a model lacks."""
    if fit.brings_its_code or fit.checkpoint.quantised.weights:
        return
    for section in fit.sections:
        members = dict(fit.within(section))
        for key, patterns in SWITCHES.items():
            is_set = section.settings.get(key)
            is_ignored = key == "attention_bias" and str(section.settings.get("model_type")).startswith(UNSWITCHED)
            if type(is_set) is not bool or is_ignored:
                continue
            matrices = [
                name for name in members if name.endswith(".weight") and any(p.fullmatch(name) for p in patterns)
            ]
            fit.compared += ["biases"] if matrices else []
            if matrices and all((f"{name.removesuffix('weight')}bias" in members) != is_set for name in matrices):
                stated = f"{fit.checkpoint.documents.config_name} has {section.path}{key} {spelled(is_set)}"
                found = "it has no bias" if is_set else "it has a bias, which the loader would drop"
                yield CONFIG_MISMATCH.finding(
                    f"{stated}, but {found}", members[matrices[0]].path, members[matrices[0]].name
                )
