"""An H100 for machines that have none.

Graphs are lowered from fake CUDA tensors and compiled to real cubins. Their wrappers then run on CPU memory against a
simulated driver, which carries out each launch in Triton's interpreter.
"""

import contextlib
import functools
import types
from unittest import mock

from inductor_ext.inductor import host

from . import driver, hip, lowering


@functools.cache
def _start():
    simulated = hip.Driver() if lowering.IS_AMD else driver.Driver()
    services = types.SimpleNamespace(driver_symbol=simulated.symbol, new_pool=lambda device: driver.Pool(simulated))
    host.adapter().start_gpu(services, simulated.symbol("current_stream"), 0)
    return simulated


@contextlib.contextmanager
def simulated_gpu():
    """Meanwhile the backend treats CPU tensors as the GPU's, but for the 0-dim doubles that stand for Python floats."""
    simulated = _start()
    with lowering.for_fake_gpu(simulated.kernels), mock.patch.object(host, "start_gpu"):
        yield simulated
    faults, simulated.faults = simulated.faults, []
    assert not faults, "\n".join(faults)
