"""The virtual NPU's primitives, for one value of each input. The attributes follow the inputs."""

import math

from tensorcheck.formulas import COPY, Formula, finiteness, kl, pnorm
from tensorcheck.formulas.elementary import add, exp, log, log1p, wide

# Rounding a sum to float32 first does not change how it rounds to F16 or BF16.
ADD = Formula("Add", lambda x, y: x + y)
SUB = Formula("Sub", lambda x, y: x - y)
MUL = Formula("Mul", lambda x, y: wide(x) * y)
DIV = Formula("Div", lambda x, y: wide(x) / y)
POW = Formula("Pow", lambda x, y: math.pow(wide(x), wide(y)))
MULS = finiteness.SCALE
LOG = Formula("Log", lambda x: math.nan if x < 0 else log(abs(x)))
LOG1P = Formula("Log1p", log1p)
EXP = Formula("Exp", exp)
ABS = Formula("Abs", pnorm.magnitude)
SIGN = Formula("Sign", lambda x: 1.0 if x > 0 else -1.0 if x < 0 else x)
CAST = COPY
CLIP = Formula("ClipByValue", lambda x, low, high: low if x < low else high if x > high else x)
RELATIVE_POW = Formula("RelativePow", pnorm.relative_power)

ONE = Formula("OnesLike", lambda _x: 1.0)
SELECT = Formula("Select", lambda condition, x, y: x if condition else y)
GREATER_EQUAL = Formula("GreaterEqual", lambda x, y: x >= y)
EQUAL = Formula("Equal", lambda x, y: x == y)

SUM = Formula("ReduceSumD", None, add)
MAX = Formula("ReduceMax", None, pnorm.largest, -math.inf)
MIN = Formula("ReduceMin", None, pnorm.smallest, math.inf)
SQUARE_SUM = pnorm.SQUARES
KL_DIV = {log_target: kl.loss(log_target, is_narrow=True, reduced=True) for log_target in (False, True)}
