"""Rules about the file itself."""

from tensorcheck.records import Finding, Flaw
from tensorcheck.rules import Rule

RULES = {
    rule.name: rule
    for rule in (
        Rule("not-safetensors", "error", "Download or save the checkpoint again, or convert it to safetensors."),
        Rule(
            "truncated",
            "error",
            "A download, copy or save stopped early, or the disk was full. Fetch or save the file again.",
        ),
        Rule(
            "trailing-bytes",
            "error",
            "Loaders refuse such a file. A resumed download may have appended to it, or it was written over a longer "
            "one. Delete it, and fetch or save it again.",
        ),
        Rule(
            "bad-header",
            "error",
            "The file was damaged, or written by a faulty tool. Fetch it again, or save it with safetensors.",
        ),
        Rule(
            "no-tensors",
            "error",
            "An empty state dict was saved, often because the weights were sharded (ZeRO-3, FSDP) or an adapter's "
            "names did not match. Gather the weights and save again.",
        ),
    )
}


def report(flaw: Flaw, path: str) -> Finding:
    return RULES[flaw.rule].finding(flaw.problem, path, flaw.tensor)
