import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import needs_subwords

pytestmark = pytest.mark.slow


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
def test_a_damaged_file_loads_correctly_or_is_refused(tmp_path):
    needs_subwords()  # one of the stored models has subwords
    done = subprocess.run(
        [sys.executable, "-m", "tests.storage.damage", tmp_path / "damaged"],
        cwd=Path(__file__).parent.parent.parent,
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    assert outcomes.keys() == {"loaded", "refused"}
    assert min(outcomes.values()) > 30
