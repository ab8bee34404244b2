import pytest
from support.cuda_host import as_cuda_backend, build_library


@pytest.fixture(scope="session")
def host_library(tmp_path_factory):
    return build_library(tmp_path_factory.mktemp("cuda_on_host"))


@pytest.fixture
def host(host_library):
    """The cuda backend, running on the CPU through the shim."""
    host_library.launches.value = host_library.backwards.value = host_library.refuses.value = 0
    host_library.assertion.value = None
    with as_cuda_backend(host_library.operators):
        yield host_library
