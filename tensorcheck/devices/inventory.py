"""The devices of this machine."""

from tensorcheck.devices.cuda import loader
from tensorcheck.errors import DeviceError
from tensorcheck.interop import driver
from tensorcheck.records import DeviceInfo
from tensorcheck.system import MACHINE, usable_cores

NPU = DeviceInfo("npu", True, "a model of an Ascend-style accelerator, not hardware; it runs on the CPU")


def list_devices() -> list[DeviceInfo]:
    return [_cpu(), *_gpus(), NPU]


def _cpu() -> DeviceInfo:
    import llvmlite.binding as llvm

    features = llvm.get_host_cpu_features() if MACHINE == "x86_64" else {}
    vectors = next((name for flag, name in (("avx512bw", "AVX-512"), ("avx2", "AVX2")) if features.get(flag)), None)
    threads = usable_cores()
    parts = llvm.get_host_cpu_name(), vectors, f"{threads} thread{'s' * (threads != 1)}"
    return DeviceInfo("cpu", True, ", ".join(filter(None, parts)))


def _gpus() -> list[DeviceInfo]:
    try:
        gpus = driver.gpus()
        loader.require_compiler()
    except DeviceError as error:
        return [DeviceInfo("cuda", False, str(error).removeprefix("CUDA is not available: "))]
    return [
        DeviceInfo(
            "cuda",
            True,
            "GPU {}: {}, {:.0f} GB, compute capability {}.{}".format(
                gpu.ordinal, gpu.name, gpu.memory / 1e9, *gpu.capability
            ),
        )
        for gpu in gpus
    ]
