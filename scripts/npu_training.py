"""Fits a linear model in F16 on the virtual NPU, with dynamic loss scaling."""

import numpy as np

from tensorcheck import ops
from tensorcheck.npu import VirtualNPU

SAMPLES, FEATURES, STEPS, RATE, FIRST_SCALE = 64, 8, 24, 0.2, 2.0**18
SCHEDULE = {"incr_every": 6, "decr_every": 1, "incr_ratio": 2, "decr_ratio": 0.25}

random = np.random.default_rng(0)
INPUTS = random.standard_normal((SAMPLES, FEATURES))
TARGETS = INPUTS @ random.uniform(-3, 3, (FEATURES, 1))


class Model:
    """The weights are F32, and the passes are F16. Only the loss and the register's verdict come back to the host."""

    def __init__(self, mode):
        self.npu = npu = VirtualNPU(mode)
        self.inputs, self.targets = npu.to_device(INPUTS.astype(np.float16)), npu.to_device(TARGETS.astype(np.float16))
        self.weights = npu.to_device(np.zeros(FEATURES, np.float32))
        self.status = npu.run("NPUClearFloatStatus", npu.run("NPUAllocFloatStatus"))

    def product(self, vector, axis):
        """The inputs times a vector, summed along an axis."""
        run = self.npu.run
        terms = run("Mul", self.inputs, run("BroadcastTo", vector, shape=(SAMPLES, FEATURES)))
        return run("Cast", run("ReduceSumD", terms, axes=axis, keep_dims=axis == 1), dtype="F16")

    def loss_and_gradient(self, scale):
        """The mean squared error, and its gradient, which is scaled on the way and unscaled at the end."""
        npu, run = self.npu, self.npu.run
        with npu.label("forward"):
            errors = run("Sub", self.product(run("Cast", self.weights, dtype="F16"), axis=1), self.targets)
            loss = run("Muls", run("SquareSumV1", errors), value=1 / SAMPLES)
        with npu.label("backward"):
            scaled = self.product(run("Muls", errors, value=2 * scale / SAMPLES), axis=0)
        (gradient,), found_inf = npu.check_finite_and_unscale([run("Cast", scaled, dtype="F32")], scale, self.status)
        return float(npu.to_host(loss)), gradient, bool(npu.to_host(found_inf))

    def update(self, gradient):
        self.weights = self.npu.run("Sub", self.weights, self.npu.run("Muls", gradient, value=RATE))


def train():
    model, scale, good, bad = Model("inf-nan"), FIRST_SCALE, 0, 0
    for step in range(STEPS):
        loss, gradient, found_inf = model.loss_and_gradient(scale)
        print(f"step {step:2}  loss {loss:9.5f}  scale {scale:6.0f}" + "  skipped: the register was set" * found_inf)
        if not found_inf:
            model.update(gradient)
        scale, good, bad = ops.update_loss_scaling(found_inf, scale, good, bad, **SCHEDULE)
    first = model.npu.trace.first_set
    print(f"\nThe flag was first set by {first.operation} on {first.inputs[0]}, in the {first.label} pass.")


def compare_modes():
    print("\nThe first step again, in each mode:")
    for mode in ("inf-nan", "saturate"):
        model = Model(mode)
        _, gradient, found_inf = model.loss_and_gradient(FIRST_SCALE)
        looks_finite, verdict = ops.all_finite(model.npu.to_host(gradient)), "overflow" if found_inf else "nothing"
        print(f"{mode + ':':9} all_finite(gradient) is {looks_finite}, and the register says {verdict}")


if __name__ == "__main__":
    train()
    compare_modes()
