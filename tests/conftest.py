import contextlib
import gc

import pytest
import torch

import inductor_ext


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def fresh_compiler():
    gc.collect()
    gc.freeze()  # or each collection would walk every module, for longer than most tests take
    torch.manual_seed(0)
    yield
    for name in {each.name for each in inductor_ext.overrides.registered()}:
        inductor_ext.overrides.remove(name)
    torch.compiler.reset()


@pytest.fixture
def driver():
    """The simulated driver, with the backend compiling for it."""
    if torch.cuda.is_available():
        pytest.skip("a process has one driver, and this one has a real one")
    from .simulator import simulated_gpu

    with simulated_gpu() as simulated:
        yield simulated


@pytest.fixture
def accelerator(request):
    """Makes new tensors on the GPU, or on the simulated one where there is none."""
    if not torch.cuda.is_available():
        request.getfixturevalue("driver")
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["host", "accelerator"])
def place(request):
    """The CPU's kernels, and then a GPU's."""
    return "cpu" if request.param == "host" else request.getfixturevalue("accelerator")


@pytest.fixture
def new_stream(request, accelerator):
    """Gives context managers, each of which makes a stream of its own current."""
    if accelerator == "cpu":
        simulated, handles = request.getfixturevalue("driver"), iter(range(0x100, 0x200))
        return lambda: simulated.on_stream(next(handles))

    @contextlib.contextmanager
    def on_stream():
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.default_stream())
        with torch.cuda.stream(stream):
            yield
        stream.synchronize()

    return on_stream
