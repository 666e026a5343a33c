import pytest

from tests.servers import Web


@pytest.fixture
def web():
    with Web() as server:
        yield server
        server.shutdown()
