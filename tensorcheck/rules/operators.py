"""What `norm` and `unscale` find."""

from tensorcheck.rules import Rule

NON_FINITE_NORM = Rule(
    "non-finite-norm",
    "error",
    "A value is NaN or Inf, or the result is too large. `tensorcheck scan` says where such values lie.",
)
OVERFLOW = Rule("overflow", "error", "Skip this step's update, and lower the loss scale.")
HIDDEN_OVERFLOW = Rule(
    "hidden-overflow",
    "error",
    "The tensor holds NaN or Inf, which saturation made 0 or the largest value. `tensorcheck scan` says where.",
)
