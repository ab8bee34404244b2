import os

import pytest
import support.quick_interpreter  # noqa: F401
import torch
from filelock import FileLock
from support.cuda_host import as_cuda_backend, build_library, load_library

from m2a_kernels.checks.problem import Target
from m2a_kernels.entry import forget_plans


@pytest.fixture(scope="session")
def host_library(tmp_path_factory):
    """Parallel workers share one build, in the folder of the run that holds their own."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cuda_on_host"
    folder.mkdir(exist_ok=True)
    with FileLock(folder / "lock"):
        return load_library(build_library(folder))


@pytest.fixture
def host(host_library):
    """The cuda backend, running on the CPU through the shim."""
    host_library.launches.value = host_library.backwards.value = host_library.refuses.value = 0
    host_library.assertion.value = None
    with as_cuda_backend(host_library.operators):
        yield host_library


@pytest.fixture(params=["cpu", "triton", "cuda"])
def fast(request):
    """Each fast backend in float32, with nothing planned. Without a GPU, the last two run on the CPU."""
    on_gpu = request.param != "cpu" and torch.cuda.is_available()
    if request.param == "cuda" and not on_gpu:
        request.getfixturevalue("host")
    forget_plans()
    return Target(request.param, torch.device("cuda", 0) if on_gpu else torch.device("cpu"), torch.float32)


@pytest.fixture(params=[1, 2, 5])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def matmul():
    """PyTorch's settings for products. They are not real attributes, so `monkeypatch` cannot restore them."""
    before = torch.backends.fp32_precision, torch.backends.cuda.matmul.fp32_precision
    yield torch.backends.cuda.matmul
    torch.backends.fp32_precision, torch.backends.cuda.matmul.fp32_precision = before
