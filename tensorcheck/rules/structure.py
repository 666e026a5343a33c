"""Rules about the file itself."""

from tensorcheck.records import Finding, Rule
from tensorcheck.records.tensors import Member, Tensor

TITLE = "Files"

NOT_SAFETENSORS = Rule(
    "not-safetensors",
    "error",
    "A `*.safetensors` that holds anything else, or any weights file that holds no weights at all. An empty or "
    "all-zero file, a Git LFS pointer, a web page, a JSON error reply, a pickle, a zip archive, GGUF and others are "
    "named as such.",
    "Download or save the checkpoint again, or convert it to safetensors.",
)
TRUNCATED = Rule(
    "truncated",
    "error",
    "A file that ends early, with the number of missing bytes and the tensors that are cut off. The whole ones are "
    "still read.",
    "A download, copy or save stopped early, or the disk was full. Fetch or save the file again, or complete it "
    "with `tensorcheck repair --from`.",
)
TRAILING_BYTES = Rule(
    "trailing-bytes",
    "error",
    "Bytes after the last tensor. The tensors are still read. In a `.npy` file or a pickle, which still "
    "loads, it is a warning.",
    "Loaders refuse such a file. A resumed download may have appended to it, or it was written over a longer one. "
    "Delete it, and fetch or save it again. `tensorcheck repair` drops the bytes.",
)
BAD_HEADER = Rule(
    "bad-header",
    "error",
    "Anything else for which the safetensors library refuses a file: invalid JSON, a header over 100 MB, an unknown "
    "dtype, a size that disagrees with the shape, gaps or overlaps. Also a repeated name, which it lets through. "
    "In other formats, a damaged archive, pickle, protobuf or description of a tensor, or a path to a tensor's values "
    "that leads out of the folder.",
    "The file was damaged, or written by a faulty tool. Fetch it again, or save it with safetensors.",
)
NO_TENSORS = Rule(
    "no-tensors",
    "error",
    "A well-formed file that holds nothing.",
    "An empty state dict was saved, often because the weights were sharded (ZeRO-3, FSDP) or an adapter's names did "
    "not match. Gather the weights and save again.",
)
CHECKSUM_MISMATCH = Rule(
    "checksum-mismatch",
    "error",
    "Bytes that disagree with their seal, with the CRC-32 in their archive, or under `--verify` with a SHA-256, and "
    "bytes that cannot be inflated. Also a sealed file that is gone or has another size.",
    "The file was damaged after it was written. Fetch or save it again. `tensorcheck repair --from` restores it "
    "from another copy.",
)
UNSEALED_FILE = Rule(
    "unsealed-file",
    "warning",
    "A file in a sealed folder that the seal does not list.",
    "It was added after the folder was sealed. Remove it, or seal the folder anew with `tensorcheck seal --force`.",
)
UNSAFE_PICKLE = Rule(
    "unsafe-pickle",
    "error",
    "A pickle that would run a program, evaluate code, or open a file or a socket when it is loaded. Other classes "
    "that `torch.load(weights_only=True)` refuses give a note, by name. This is no malware scanner: it knows the "
    "usual ways of doing harm, and a pass does not make a stranger's pickle safe to load.",
    "Do not load it unless you know why it does that. Ask its source for safetensors.",
)


def checksum_mismatch(tensor: Tensor, member: Member) -> Finding:
    if member.crc is None:
        problem, advice = "Its bytes do not unpack to the values that its shape takes", CHECKSUM_MISMATCH.advice
        return BAD_HEADER.finding(problem, member.path, tensor.name, advice=advice)
    problem = "Its bytes do not have the CRC-32 that was saved with them"
    return CHECKSUM_MISMATCH.finding(problem, member.path, tensor.name)
