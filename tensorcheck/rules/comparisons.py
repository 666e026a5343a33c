"""What `diff` and `kl` find."""

from tensorcheck.records import Rule

TITLE = "What `diff` and `kl` find"

VALUES_DIFFER = Rule(
    "values-differ",
    "error",
    "Tensors that differ by more than is allowed. By default no difference is; `--rtol`, `--atol` and `--max-rel-l2` "
    "allow some.",
    "This FAIL says only that the two differ, as they do after any training. To allow some change, say how much with "
    "--rtol, --atol or --max-rel-l2.",
)
OVER_THE_BOUND = "The worst pairs are listed first. Redo the step that made B, or raise the bound if that is expected."
ONE_IS_DAMAGED = "One side has a NaN or an Inf where the other has not. `tensorcheck scan` says where."
TENSORS_DIFFER = Rule(
    "tensors-differ",
    "error",
    "Tensors that only one side has, or whose shapes differ. No tolerance allows that. In `kl --input histogram`, "
    "different shapes are only a warning, unless `--max-mean` is given.",
    "Pair them with --rename OLD=NEW, or leave them out with --exclude.",
)
WRONG_MERGE = Rule(
    "wrong-merge",
    "error",
    "With `--adapter`, a weight that is not the base plus the adapter. The difference is more than rounding can "
    "explain.",
    "The adapter was merged twice, not at all, with another scale, or into another base. Merge it again.",
)
MERGE_LOST = Rule(
    "merge-lost",
    "warning",
    "With `--adapter`, a correct merge that was mostly lost to rounding. The rounding error is over half the size of "
    "the adapter's change.",
    "The change is too small for this dtype. Merge into F32 weights and keep them in F32, or do not merge the adapter.",
)
SHARED_NAN = Rule(
    "shared-nan",
    "warning",
    "NaN at the same places on both sides. It does not count as a difference.",
    "Both checkpoints have the same damage. `tensorcheck scan` says where.",
)
SHARED_INF = Rule(
    "shared-inf",
    "warning",
    "The same Inf at the same places on both sides. It does not count as a difference. -Inf in a mask is healthy.",
    "Both checkpoints have the same damage. `tensorcheck scan` says where.",
)
NO_DISTRIBUTION = Rule(
    "no-distribution",
    "error",
    "A row that cannot be a probability distribution. It has a NaN, a +Inf or a negative probability, or it rules out "
    "every token. With `--input histogram`, it reports a NaN, or an Inf outside a mask.",
    "The model overflowed, or the row is padding. Leave padding out with --mask.",
)
NOT_NORMALISED = Rule(
    "not-normalised",
    "error",
    "A row whose probabilities do not add up to 1. It applies to `--input logprobs` and `probs`, and allows for the "
    "dtype's rounding.",
    "Such rows were normalised before they were compared. If they are logits, use --input logits. If they hold only "
    "the top tokens, save the whole vocabulary.",
)
NOT_LOGITS = Rule(
    "not-logits",
    "warning",
    "Logits that look like probabilities. The values of the worst row lie between 0 and 1, and add up to 1. It is "
    "an error unless `--max-mean` is inf.",
    "Probabilities that are read as logits give a KL that is far too small. Use --input probs.",
)
INFINITE_KL = Rule(
    "infinite-kl",
    "warning",
    "A row whose KL is infinite. The other side rules out a token that the reference allows.",
    "The two sides mask different tokens, or a small probability was rounded to 0. Save logits, before any sampler.",
)
KL_EXCEEDED = Rule(
    "kl-exceeded",
    "error",
    "A tensor whose mean divergence is above `--max-mean`, or is NaN. For rows the bound is 1 nat by default, and "
    "`--max-mean inf` only measures.",
    "Look at the worst rows. If all are high, check that both sides were given the same tokens.",
)
