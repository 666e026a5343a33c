import pytest

from tests.servers import Web
from tests.storage.contents import HEALTHY


@pytest.fixture
def web():
    with Web() as server:
        server.files["m.safetensors"], server.file = HEALTHY, f"{server.url}/m.safetensors"
        yield server
        server.shutdown()
