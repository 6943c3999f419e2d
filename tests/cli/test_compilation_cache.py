import os
import subprocess
import sys

import pytest

from tests.support import REPOSITORY_ROOT

COMPILE_THREE_PROGRAMS_SCRIPT = """
from tcgl_jax.cli.console import console_context
with console_context():
    import jax, numpy
    print([float(jax.jit(lambda x: x.sum())(numpy.ones(size))) for size in (1, 2, 3)])
"""


@pytest.mark.slow
def test_compilation_cache_replaces_corrupt_entries_once(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_COMPILATION")}
    environment |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}

    def run_script():
        """Returns the modification time and size of each cache entry after the script has run."""
        command = [sys.executable, "-c", COMPILE_THREE_PROGRAMS_SCRIPT]
        process = subprocess.run(
            command, env=environment, cwd=REPOSITORY_ROOT, capture_output=True, text=True, check=True
        )
        assert process.stdout == "[1.0, 2.0, 3.0]\n"
        assert "compilation cache" not in process.stderr
        return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in tmp_path.rglob("*-cache")}

    original_entries = run_script()
    truncated_path, empty_path, intact_path = original_entries
    os.truncate(truncated_path, 50)
    os.truncate(empty_path, 0)

    repaired_entries = run_script()
    assert min(size for _, size in repaired_entries.values()) > 50
    assert repaired_entries.keys() == original_entries.keys()
    assert repaired_entries[intact_path] == original_entries[intact_path]
    assert run_script() == repaired_entries
