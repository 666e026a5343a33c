"""What `diff` and `kl` find."""

from tensorcheck.records import Rule

TITLE = "What `diff` and `kl` find"

VALUES_DIFFER = Rule(
    "values-differ",
    "error",
    "Tensors that have moved further than `--rtol`, `--atol` and `--max-rel-l2` allow, which by default is not at all.",
    "If some change is expected, say how much with --rtol, --atol or --max-rel-l2.",
)
TENSORS_DIFFER = Rule(
    "tensors-differ",
    "error",
    "Tensors that only one side has, or whose shapes differ. No tolerance covers them. For `histogram`, other shapes "
    "are a warning, and under `--max-mean` an error.",
    "Pair them with --rename OLD=NEW, or leave them out with --exclude.",
)
WRONG_MERGE = Rule(
    "wrong-merge",
    "error",
    "With `--adapter`, a weight that is further from the base plus the adapter's change than rounding explains.",
    "The adapter was merged twice, not at all, with another scale, or into another base. Merge it again.",
)
MERGE_LOST = Rule(
    "merge-lost",
    "warning",
    "With `--adapter`, a right merge whose rounding error is over half the size of the adapter's change.",
    "The change is too small for this dtype. Merge into F32 weights and keep them so, or keep the adapter apart.",
)
SHARED_NAN = Rule(
    "shared-nan",
    "warning",
    "NaN at the same places on both sides, which is no difference.",
    "Both checkpoints are damaged alike. `tensorcheck scan` says where.",
)
SHARED_INF = Rule(
    "shared-inf",
    "warning",
    "The same Inf at the same places on both sides, which is no difference. -Inf in a mask is healthy.",
    "Both checkpoints are damaged alike. `tensorcheck scan` says where.",
)
NO_DISTRIBUTION = Rule(
    "no-distribution",
    "error",
    "A row with a NaN, a +Inf, a negative probability, or no token that is possible. For `histogram`, a NaN, or an "
    "Inf outside a mask.",
    "The model overflowed, or the row is padding. Leave padding out with --mask.",
)
NOT_NORMALISED = Rule(
    "not-normalised",
    "error",
    "Under `logprobs` or `probs`, a row whose probabilities are further from a sum of 1 than its dtype explains.",
    "Such rows were normalised before they were compared. If they are logits, use --input logits. If they hold only "
    "the top tokens, save the whole vocabulary.",
)
NOT_LOGITS = Rule(
    "not-logits",
    "warning",
    "Logits whose worst row is between 0 and 1 and adds up to 1. Under `--max-mean` it is an error.",
    "Taken for logits, any two rows of probabilities look alike. Use --input probs.",
)
INFINITE_KL = Rule(
    "infinite-kl",
    "warning",
    "A row in which the other side rules out a token that the reference allows.",
    "The two sides mask different tokens, or a small probability was rounded to 0. Save logits, before any sampler.",
)
KL_EXCEEDED = Rule(
    "kl-exceeded",
    "error",
    "A tensor whose mean divergence is above `--max-mean`, or is NaN.",
    "Look at the worst rows. If all are high, check that both sides were given the same tokens.",
)
