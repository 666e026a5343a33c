"""Reads values as the commands do."""

from tensorcheck.devices.runtime.buffers import blank


def bytes_of(values, tensor, first, count):
    """Gives some of a tensor's values, in its dtype."""
    out = blank(tensor.dtype, count)
    values.read(tensor, first, count, out.address)
    return memoryview(out.owner)
