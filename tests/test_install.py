"""The package as users get it."""

import subprocess
import sys
from pathlib import Path

import pytest

from .helpers import run_script

ROOT = Path(__file__).parent.parent


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), "-q", "--no-deps"], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_outside_the_checkout(tmp_path, source):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        pip("wheel", requirement, "--wheel-dir", tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    pip("install", requirement, "--target", site)
    assert [each.name for each in site.iterdir() if each.suffix != ".dist-info"] == ["inductor_ext"]
    script = """
        import sys, torch
        x = torch.randn(4, 4)
        fast = torch.compile(lambda x: (x @ x).sin(), backend="inductor_ext", options={"strict": True})
        torch.testing.assert_close(fast(x), (x @ x).sin())
        print(sys.modules["inductor_ext.wrappers.build"].INCLUDE)
    """
    assert run_script(tmp_path, script, env={"PYTHONPATH": str(site)}).stdout.startswith(str(site))
