"""Rules about the file itself."""

from tensorcheck.records import Finding, Flaw, Rule

TITLE = "Files"

NOT_SAFETENSORS = Rule(
    "not-safetensors",
    "error",
    "Another kind of file. An empty or all-zero file, a Git LFS pointer, a web page, a JSON error reply, a pickle, a "
    "zip archive, GGUF and others are named as such.",
    "Download or save the checkpoint again, or convert it to safetensors.",
)
TRUNCATED = Rule(
    "truncated",
    "error",
    "A file that ends early, with the number of missing bytes and the tensors that are cut off. The whole ones are "
    "still read.",
    "A download, copy or save stopped early, or the disk was full. Fetch or save the file again.",
)
TRAILING_BYTES = Rule(
    "trailing-bytes",
    "error",
    "Bytes after the last tensor. The tensors are still read.",
    "Loaders refuse such a file. A resumed download may have appended to it, or it was written over a longer one. "
    "Delete it, and fetch or save it again.",
)
BAD_HEADER = Rule(
    "bad-header",
    "error",
    "Anything else for which the safetensors library refuses a file: invalid JSON, a header over 100 MB, an unknown "
    "dtype, a size that disagrees with the shape, gaps or overlaps. Also a repeated name, which it lets through.",
    "The file was damaged, or written by a faulty tool. Fetch it again, or save it with safetensors.",
)
NO_TENSORS = Rule(
    "no-tensors",
    "error",
    "A well-formed file that holds nothing.",
    "An empty state dict was saved, often because the weights were sharded (ZeRO-3, FSDP) or an adapter's names did "
    "not match. Gather the weights and save again.",
)
_BY_NAME = {rule.name: rule for rule in (NOT_SAFETENSORS, TRUNCATED, TRAILING_BYTES, BAD_HEADER, NO_TENSORS)}


def report(flaw: Flaw, path: str) -> Finding:
    return _BY_NAME[flaw.rule].finding(flaw.problem, path, flaw.tensor)
