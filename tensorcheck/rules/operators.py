"""What `norm` and `unscale` find."""

from tensorcheck.records import Rule

TITLE = "What `norm` and `unscale` find"

NON_FINITE_NORM = Rule(
    "non-finite-norm",
    "error",
    "A norm that is NaN or Inf.",
    "A value is NaN or Inf, or the result is too large. `tensorcheck scan` says where such values lie.",
)
OVERFLOW = Rule(
    "overflow",
    "error",
    "A gradient that is not finite, before or after it is unscaled.",
    "Skip this step's update, and lower the loss scale.",
)
UNDERFLOW = Rule(
    "underflow",
    "warning",
    "An F16 gradient that is mostly lost when it is unscaled. Most of its non-zero values become zero.",
    "F16 is too narrow for the true gradients, which is why they were scaled. Convert IN to F32 first.",
)
HIDDEN_OVERFLOW = Rule(
    "hidden-overflow",
    "error",
    "An overflow that the NPU's `saturate` mode has hidden. The norm looks finite, although the status register was "
    "set.",
    "The tensor holds NaN or Inf, which saturation turned into 0 or the largest value. `tensorcheck scan` says where.",
)
