"""Asks the safetensors library whether it can open the files of the copy."""

import json
from collections.abc import Iterator

from tensorcheck.commands.repair.places import is_in_an_archive
from tensorcheck.formats.registry import is_safetensors_name
from tensorcheck.records import Finding, ScanReport
from tensorcheck.rules.structure import BAD_HEADER, NO_TENSORS, NOT_SAFETENSORS, TRAILING_BYTES, TRUNCATED

REFUSALS = {rule.name for rule in (BAD_HEADER, NO_TENSORS, NOT_SAFETENSORS, TRAILING_BYTES, TRUNCATED)}


def try_opening(scanned: ScanReport) -> Iterator[tuple[str, Finding | None]]:
    """Opens each safetensors file that the scan expects the library to open, and gives its path with any refusal."""
    from safetensors import SafetensorError, safe_open

    refused = {finding.path for finding in scanned.findings if finding.rule in REFUSALS}
    for file in scanned.files:
        if (
            file.path
            and is_safetensors_name(file.path)
            and file.path not in refused
            and not is_in_an_archive(file.path)
        ):
            try:
                with safe_open(file.path, "numpy"):
                    yield file.path, None
            except (SafetensorError, OSError) as error:
                if all(map(_library_knows, {tensor.dtype for tensor in file.tensors})):
                    yield file.path, BAD_HEADER.finding(f"The safetensors library refuses it: {error}", file.path)


def _library_knows(dtype: str) -> bool:
    """Whether the installed library has the dtype. An old one refuses a sound file with, say, F4."""
    from safetensors import SafetensorError, deserialize

    header = json.dumps({"x": {"dtype": dtype, "shape": [0], "data_offsets": [0, 0]}}).encode()
    try:
        deserialize(len(header).to_bytes(8, "little") + header)  # type: ignore[no-untyped-call]
    except SafetensorError:
        return False
    return True
