import pytest

LACKED_BY_THE_NPU = ("F64", "C64", "I32", "U32", "I64", "U64")  # tests/npu holds it to refusing them


@pytest.fixture(params=["cpu", "npu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def hardware(request):
    """For a test that needs float64, or a place where torch's tensors can lie."""
    return request.param


def pytest_collection_modifyitems(config, items):
    def is_lacked(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        return given.get("device") == "npu" and given.get("dtype") in LACKED_BY_THE_NPU

    config.hook.pytest_deselected(items=list(filter(is_lacked, items)))
    items[:] = [item for item in items if not is_lacked(item)]
