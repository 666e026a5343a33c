"""Where tensors' bytes come from."""

from tensorcheck.storage.arrays import Array, Memory
from tensorcheck.storage.files import LocalFile

# An offset counts bytes into a file, is an address in `Memory`, or counts bytes into a dense copy of an `Array`.
Source = LocalFile | Memory | Array

__all__ = ["Array", "LocalFile", "Memory", "Source"]
