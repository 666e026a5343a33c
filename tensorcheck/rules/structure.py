"""Rules about the file itself."""

from collections.abc import Iterable
from functools import partial

from tensorcheck.records import Breach, Finding, Rule, Scope
from tensorcheck.records.tensors import Member, Mismatch, Tensor

TITLE = "Files"

# A fault of a file is damage, whatever the file is for.
file_rule = partial(Rule, scope=Scope.ALL, is_damage=True)

NOT_SAFETENSORS = file_rule(
    Breach.NOT_SAFETENSORS.value,
    "error",
    "A file that is not what its name says. That is a `*.safetensors` in another format, such as a pickle, a zip "
    "archive or GGUF, or any weights file that is empty, all zeros, a Git LFS pointer, a web page or a JSON error "
    "reply. The message says which.",
    "Download or save the checkpoint again, or convert it to safetensors.",
)
TRUNCATED = file_rule(
    Breach.TRUNCATED.value,
    "error",
    "A file that ends early. The message gives the number of missing bytes and the tensors that are cut off. The "
    "complete tensors are still read. It also reports an Orbax save that was never committed.",
    "A download, copy or save stopped early, or the disk was full. Fetch or save the file again, or complete it "
    "with `tensorcheck repair --from`.",
)
TRAILING_BYTES = file_rule(
    Breach.TRAILING_BYTES.value,
    "error",
    "Bytes after the last tensor. The tensors are still read. GGUF, a `.npy` file and a pickle still load, so there it "
    "is only a warning if the bytes are plainly no values.",
    "A resumed download repeated a range, which shifts all later values, or appended to the file; or it was written "
    "over a longer file. Fetch or save it again. `tensorcheck repair` drops the extra bytes if it can locate them.",
)
BAD_HEADER = file_rule(
    Breach.BAD_HEADER.value,
    "error",
    "A damaged or invalid header. In safetensors, that is invalid JSON, a header over 100 MB, an unknown dtype, a size "
    "that disagrees with the shape, a gap, an overlap, a repeated name, or anything else that the safetensors library "
    "refuses. In other formats, it is a damaged archive, pickle, protobuf or tensor description, or a path to external "
    "data that leads out of the folder.",
    "The file was damaged, or written by a faulty tool. Fetch it again, or save it with safetensors.",
)
NO_TENSORS = file_rule(
    Breach.NO_TENSORS.value,
    "error",
    "A valid file that holds no tensors.",
    "An empty state dict was saved, often because the weights were sharded (ZeRO-3, FSDP) or an adapter's names did "
    "not match. Gather the weights and save again.",
)
CHECKSUM_MISMATCH = file_rule(
    Breach.CHECKSUM_MISMATCH.value,
    "error",
    "Bytes that do not match their seal or checksum. The checksum is an archive's CRC-32, or with `--verify` a "
    "SHA-256. It also reports compressed bytes that cannot be decompressed, and a sealed file that is missing or has "
    "another size.",
    "The file was damaged after it was written. Fetch or save it again. `tensorcheck repair --from` restores it "
    "from another copy.",
)
UNSEALED_FILE = file_rule(
    "unsealed-file",
    "warning",
    "A file in a sealed folder that the seal does not list.",
    "It was added after the folder was sealed. Remove it, or seal the folder again with `tensorcheck seal --force`.",
)
UNSAFE_PICKLE = file_rule(
    Breach.UNSAFE_PICKLE.value,
    "error",
    "A pickle that would do something dangerous when it is loaded. That means running a program, evaluating code, or "
    "opening a file or a socket. A note names any other class that `torch.load(weights_only=True)` refuses. This is "
    "not a malware scanner: it knows only the usual attacks, so a pass does not make a stranger's pickle safe to load.",
    "Do not load it unless you know why it does that. Ask its publisher for safetensors.",
)


def crc_findings(mismatches: Iterable[Mismatch]) -> list[Finding]:
    return list(dict.fromkeys(_crc_finding(*mismatch) for mismatch in mismatches))


def _crc_finding(tensor: Tensor, member: Member) -> Finding:
    if member.crc is None:
        problem, advice = "Its bytes do not unpack to the values that its shape takes", CHECKSUM_MISMATCH.advice
        return BAD_HEADER.finding(problem, member.path, tensor.name, advice=advice)
    if member.path != member.file.path:  # a whole file, in which a CRC cannot tell the tensor
        return CHECKSUM_MISMATCH.finding("The file does not have the CRC-32 that its archive gives", member.path)
    problem = "Its bytes do not have the CRC-32 that was saved with them"
    return CHECKSUM_MISMATCH.finding(problem, member.path, tensor.name)
