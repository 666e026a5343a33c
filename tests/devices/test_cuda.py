"""Every CUDA kernel compiles and assembles, which needs no GPU. Only `make test-gpu` shows that they are right."""

import ctypes
import importlib.util
import re
from types import SimpleNamespace

import pytest

import tensorcheck
from tensorcheck.checkpoints.pair import load_side
from tensorcheck.devices.cuda import compiler, loader
from tensorcheck.devices.runtime.cache import Kernel
from tensorcheck.devices.workspace import Pairing, Variant
from tensorcheck.dtypes import BF16, BOOL, C128, DTYPES, F8_E4M3, F16, F32, F64, I8, U64
from tensorcheck.encodings.ggml import TYPES
from tensorcheck.formulas import finiteness, kl, pnorm
from tensorcheck.interop import driver
from tensorcheck.interop.library import BY_NUMPY_NAME
from tests.encodings.test_schemes import FIXTURES
from tests.files import save, save_sparse, weights

HOPPER, TURING = (9, 0), (7, 5)
EVERY_DTYPE = list(dict.fromkeys([*DTYPES.values(), *BY_NUMPY_NAME.values()]))


@pytest.fixture
def build(monkeypatch):
    def ptx_of(name, *options, parameters=(int,) * 4, capability=HOPPER):
        # numba-cuda asks the current GPU for its capability when a kernel calls a function.
        gpu = SimpleNamespace(compute_capability=capability)
        monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: gpu)
        ptx = compiler.compile_ptx(Kernel(f"cuda.kernels.{name}", options), parameters, capability)
        assert compiler.assemble(ptx, capability).startswith(b"\x7fELF")
        # These lose subnormals, or the fixed order.
        assert not re.search(r"(?<!rcp\.approx|ex2\.approx)\.ftz|\b(atom|red)\.[\w.]*f(32|64)", ptx)
        assert ".shared" not in ptx  # lanes exchange registers, so they have nothing to race for
        return ptx

    return ptx_of


@pytest.mark.parametrize("dtype", EVERY_DTYPE, ids=repr)
def test_scan_kernels(build, dtype):
    ptx = build("scan:summarise_values", dtype)
    assert "shfl.sync.bfly" in ptx
    assert re.search(r"\.maxntid 128\b.*\n\.minnctapersm 6", ptx)
    if dtype in (BF16, F16, F32, F8_E4M3, I8):
        assert ptx.count("ld.global.nc.L1::no_allocate.v4") >= 4
        assert ".local" not in ptx
    build("scan:row_norms", dtype)


@pytest.mark.parametrize("dtype", [BF16, F32, F64], ids=repr)
def test_kernels_for_one_array(build, dtype):
    ptx = build("scan:summarise_array", dtype)
    assert dtype is F64 or ".local" not in ptx


@pytest.mark.parametrize("dtype", [F64, I8, U64], ids=repr)
def test_merge_kernels_for_each_type_of_extremum(build, dtype):
    build("scan:merge_summaries", dtype)


@pytest.mark.parametrize("width", [1, 2, 4, 8, 16])
def test_gather_kernels(build, width):
    build("copies:gather", width, parameters=(int,) * 6)


SWEEP = (int,) * 11 + (int, int, float, float)


@pytest.mark.parametrize("name", ["rows", "columns"])
@pytest.mark.parametrize(
    ("variant", "size"),
    [
        (Variant(pnorm.whole_norm(2), (BF16,), F64), 8),
        (Variant(pnorm.LARGEST, (F8_E4M3,), F64), 16),
        (Variant(pnorm.SMALLEST, (BF16,), F64), 8),
        (Variant(pnorm.RELATIVE_NORM, (F64,), F64), 1),
        (Variant(pnorm.whole_gradient(3), (F16,), F16), 8),
        (Variant(kl.loss(False, True, True), (BF16, F32), F64), 4),
        (Variant(finiteness.IS_NAN, (F32,), BOOL), 4),
        (Variant(pnorm.SQUARES, (BY_NUMPY_NAME["float4_e2m1fn"],), F64), 1),
    ],
    ids=repr,
)
def test_operator_kernels(build, name, variant, size):
    ptx = build(f"operators:{name}", variant, size, parameters=SWEEP)
    assert ".local" not in ptx
    assert size == 1 or ptx.count("ld.global.nc.L1::no_allocate.v4") >= 4


@pytest.mark.parametrize(("dtype", "size"), [(BF16, 8), (F32, 1), (F64, 1), (C128, 1)], ids=repr)
def test_the_kernels_of_a_batch(build, dtype, size):
    formula, given = (pnorm.relative_whole_norm(2), int) if dtype.real is F64 else (pnorm.whole_norm(2), float)
    ptx = build("operators:pieces", Variant(formula, (dtype,), F64), size, parameters=(int,) * 4 + (given,))
    assert ".local" not in ptx
    assert size == 1 or ptx.count("ld.global.nc.L1::no_allocate.v4") >= 4
    build("operators:join", Variant(formula.joining, (F64,), F64), parameters=(int,) * 4 + (given,))


@pytest.mark.parametrize("size", [1, 8])
def test_the_kernels_that_watch_for_overflow(build, size):
    build("operators:search", Variant(finiteness.ANY_NOT_FINITE, (BF16,), BF16), size, parameters=(int,) * 7)
    build("operators:pieces", Variant(finiteness.SCALE, (BF16,), BF16), size, parameters=(int,) * 4 + (float,))


@pytest.mark.parametrize(
    ("pairing", "size"),
    [(Pairing("logits", BF16, BF16), 8), (Pairing("probs", F64, F32), 1), (Pairing("drift", F32, F16), 4)],
    ids=repr,
)
def test_the_kernels_that_compare(build, pairing, size):
    ptx = build("pairs:compare", pairing, size, parameters=(int,) * 6 + (float, float))
    assert size == 1 or (ptx.count("ld.global.nc.L1::no_allocate.v") >= 8 and ".local" not in ptx)
    build("pairs:join", pairing)
    build("pairs:tally", pairing.x, parameters=(int, int, int, float, float, float, int))


def test_the_oldest_gpus(build):
    assert ".target sm_75" in build("scan:summarise_values", F16, capability=TURING)


def test_the_clash_with_new_numpy_is_explained(build, monkeypatch):
    def fail(*_, **__):
        return SimpleNamespace().row_stack

    monkeypatch.setattr("numba.cuda.compile_ptx", fail)
    with pytest.raises(tensorcheck.DeviceError, match=r"pip install 'numpy<2\.5'"):
        build("copies:gather", 1)


def test_a_missing_compiler_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(tensorcheck.DeviceError, match="pip install 'numba-cuda"):
        loader.require_compiler()


@pytest.mark.gpu
def test_results_repeat_exactly(path):
    save(path, {"x": weights(20_000_003, "BF16")})
    reports = [tensorcheck.scan(path, device="cuda") for _ in range(5)]
    assert reports == reports[:1] * 5


@pytest.mark.gpu
def test_gpu_memory_stays_bounded(path):
    reserved_high, peak = 6, ctypes.c_uint64(0)  # CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH
    gpu = driver.gpu(0)
    with gpu:
        driver.call("cuCtxSynchronize")
        driver.call("cuMemPoolTrimTo", gpu.pool, 0)
        driver.call("cuMemPoolSetAttribute", gpu.pool, reserved_high, ctypes.byref(peak))
        assert tensorcheck.scan(save_sparse(path, "F32", 1 << 30), device="cuda").passed
        driver.call("cuMemPoolGetAttribute", gpu.pool, reserved_high, ctypes.byref(peak))
    assert 0 < peak.value <= 512 << 20


@pytest.mark.parametrize("number", [12, 16, 23, 39])
def test_decoders_of_blocks(build, number):
    build("copies:decode", TYPES[number].decoder)


@pytest.mark.parametrize(
    "case", ["gptq-3bit-g32-sym", "gptq-4bit-g32-actorder", "awq-4bit-g32", "bnb-nf4-b64", "ct-nvfp4"]
)
def test_decoders_of_siblings(build, case):
    (weight,) = load_side(str(FIXTURES / case)).quantised.weights.values()
    for form in {weight.encoding.decoder, weight.as_stored().encoding.decoder}:
        build("copies:decode", form)
