"""The virtual NPU: a model of an accelerator that finds overflow by a status register. Its kernels run on the host."""

MODES = ("inf-nan", "saturate")
