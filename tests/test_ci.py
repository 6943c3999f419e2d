"""Tests that `conftest.py` turns every kind of skip into a failure when CI=true."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import REPOSITORY_ROOT

_SKIPPING_TESTS = """
import pytest
def test_browser(): pytest.skip("chromium is not installed")
def test_import(): pytest.importorskip("a_missing_module")
def test_data(real_data_directory): pass
@pytest.mark.skipif(True, reason="needs strace")
def test_marker(): pass
@pytest.mark.xfail(strict=True)
def test_expected_failure(): assert False
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ci", "expected_summary"), [("true", "2 failed, 1 xfailed, 3 errors"), ("", "5 skipped, 1 xfailed")]
)
def test_skipped_test_fails_in_ci(tmp_path, ci, expected_summary):
    shutil.copy(REPOSITORY_ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "test_functions.py").write_text(_SKIPPING_TESTS)
    (tmp_path / "test_module.py").write_text("import pytest; pytest.importorskip('a_missing_module')")
    environment = os.environ | {"CI": ci, "TCGL_TEST_DATA": ""}
    command = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors"]
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert output.splitlines()[-1].startswith(expected_summary), output
