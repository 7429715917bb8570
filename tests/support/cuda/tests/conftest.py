import subprocess
from ctypes import c_void_p

import pytest

from tests.support.cuda.tests.host import DriverError, Host


@pytest.fixture
def host():
    """The driver, with the first device's context current."""
    try:
        host = Host()
        host.Init(0)
    except (OSError, DriverError):
        pytest.skip("there is neither a GPU nor the CUDA stand-in")
    host.CtxPushCurrent(host.new("DevicePrimaryCtxRetain", 0))
    yield host
    host.new("CtxPopCurrent", kind=c_void_p)


@pytest.fixture
def assemble(ptxas, tmp_path):
    """Whether NVIDIA's assembler takes some PTX for an H100."""

    def takes(ptx):
        (tmp_path / "module.ptx").write_text(ptx)
        command = [ptxas, "--gpu-name=compute_90", "module.ptx"]
        return not subprocess.run(command, cwd=tmp_path).returncode

    return takes
