"""Tests for the notebooks' install cell, and for how `setup.py` selects TensorFlow and the CUDA plugin."""

import json
import os
import re
import subprocess
import venv
import zipfile
from pathlib import Path

import packaging
import pytest

from tests.colabs.notebook_support import NOTEBOOK_PATHS, write_fake_nvidia_smi
from tests.support import REPOSITORY_ROOT


def read_install_cell(path=NOTEBOOK_PATHS[0]):
    return "".join(json.loads(path.read_text())["cells"][1]["source"])


def write_clone(directory):
    (directory / "tcgl_jax").mkdir(parents=True)
    (directory / "tcgl_jax/__init__.py").write_text("__version__ = 'clone'")
    (directory / "setup.py").touch()
    return directory


def write_metadata(directory, name, version):
    info = directory / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")


def write_wheel(directory, name, version, *requirements):
    path = directory / f"{name}-{version}-py3-none-any.whl"
    info = f"{name}-{version}.dist-info"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    fields += [f"Requires-Dist: {requirement}" for requirement in requirements]
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}/__init__.py", f"__version__ = '{version}'")
        wheel.writestr(f"{info}/METADATA", "\n".join(fields))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        wheel.writestr(f"{info}/RECORD", "")
    return path


@pytest.fixture
def cell_functions(tmp_path, monkeypatch):
    """The install cell's functions, on a machine with no accelerator."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("TPU_ACCELERATOR_TYPE", raising=False)
    namespace = {}
    exec(read_install_cell().partition("\n# -P ")[0], namespace)
    return namespace


@pytest.fixture
def empty_environment(tmp_path):
    """The site-packages of an environment with only pip and packaging, and a function that runs code in it."""
    venv.create(tmp_path / "env")
    (site_packages,) = tmp_path.glob("env/lib/*/site-packages")
    for module in (pytest.importorskip("pip"), packaging):
        (site_packages / module.__name__).symlink_to(Path(module.__file__).parent)
    environment = os.environ | {"PYTHONPATH": "", "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}

    def run_cells(*cells, cwd=tmp_path):
        command = [tmp_path / "env/bin/python", "-c", "\n".join(cells)]
        return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)

    return site_packages, run_cells


def read_install_cell_with_source(source):
    return read_install_cell().replace('SOURCE = ""', f"SOURCE = {str(source)!r}")


def test_notebooks_have_identical_install_cells():
    assert len({read_install_cell(path) for path in NOTEBOOK_PATHS}) == 1


@pytest.mark.parametrize(
    ("installed_versions", "cuda_version", "expected"),
    [
        ({}, None, "jax>=0.10"),
        ({}, "12.4", "jax[cuda12]>=0.10"),
        ({}, "13.0", "jax[cuda13]>=0.10"),
        ({"jax": "0.11.1"}, None, "jax==0.11.1"),
        ({"jax": "0.11.1"}, "13.0", "jax[cuda13]==0.11.1"),
        ({"jax": "0.11.1", "jax-cuda12-plugin": "0.11.1"}, "13.0", "jax[cuda12-local]==0.11.1"),
        ({"jax": "0.11.1", "jax-cuda13-plugin": "0.11.1"}, "13.0", "jax[cuda13-local]==0.11.1"),
        ({"jax": "0.7.2", "jax-cuda12-plugin": "0.7.2"}, "13.0", "jax[cuda12]>=0.10"),
        ({"jax": "0.7.2", "jax-cuda12-plugin": "0.7.2"}, None, "jax[cuda12]>=0.10"),
        ({"jax": "0.11.2", "libtpu": "0.0.50"}, None, "jax==0.11.2"),
        ({"jax": "0.7.2", "libtpu": "0.0.21"}, None, "jax[tpu]>=0.10"),
    ],
)
def test_install_cell_keeps_compatible_jax_and_plugin(
    cell_functions, tmp_path, installed_versions, cuda_version, expected
):
    if cuda_version:
        write_fake_nvidia_smi(tmp_path, cuda_version)
    assert cell_functions["resolve_requirement"]("jax>=0.10", installed_versions) == expected


def test_install_cell_adds_libtpu_on_tpu(cell_functions, monkeypatch):
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v5e-1")
    assert cell_functions["resolve_requirement"]("jax>=0.10", {}) == "jax[tpu]>=0.10"


@pytest.mark.parametrize("required_name", ["tensorflow", "tensorflow-cpu"])
@pytest.mark.parametrize("installed_name", ["tensorflow", "tensorflow-cpu", None])
def test_install_cell_keeps_installed_tensorflow_variant(cell_functions, required_name, installed_name):
    installed_versions = {installed_name: "2.20.0"} if installed_name else {}
    requirement = cell_functions["resolve_requirement"](f"{required_name}>=2.20", installed_versions)
    assert requirement == f"{installed_name or required_name}>=2.20"


@pytest.mark.parametrize("working_directory", [".", "tcgl_jax", "tcgl_jax/colabs"])
def test_install_cell_finds_nearby_clone(empty_environment, tmp_path, working_directory):
    _, run_cells = empty_environment
    clone = write_clone(tmp_path / "tcgl_jax")
    (clone / "colabs").mkdir()
    write_metadata(clone, "tcgl_jax", "0")  # Building a wheel leaves this metadata in the clone.
    source = read_install_cell().replace(
        "    install_package(SOURCE or find_source())", "    print(Path(find_source()).resolve())"
    )
    assert run_cells(source, cwd=tmp_path / working_directory).stdout == f"{clone.resolve()}\n"


def test_install_cell_requires_source_without_clone(empty_environment):
    _, run_cells = empty_environment
    assert "Set SOURCE" in run_cells(read_install_cell()).stderr


def test_install_cell_installs_once_and_unloads_shadowing_clone(empty_environment, tmp_path):
    site_packages, run_cells = empty_environment
    write_clone(tmp_path / "tcgl_jax")
    write_metadata(site_packages, "tensorflow", "2.20.0")
    source = read_install_cell_with_source(
        write_wheel(tmp_path, "tcgl_jax", "9", "tensorflow-cpu>=2.20", 'torch; extra == "torch"')
    )
    result = run_cells("import tcgl_jax", source, source, "import tcgl_jax; print(tcgl_jax.__version__)")
    assert result.stdout == "Installed.\n9\n", result.stderr


def test_clone_does_not_shadow_editable_install(empty_environment, tmp_path):
    site_packages, run_cells = empty_environment
    clone = write_clone(tmp_path / "tcgl_jax")
    # Like setuptools, install a finder that runs after the search of sys.path.
    (site_packages / "editable.py").write_text(
        "from importlib.machinery import PathFinder\n"
        f"def find_spec(name, *_): return PathFinder.find_spec(name, [{str(clone)!r}])"
    )
    (site_packages / "editable.pth").write_text("import sys, editable; sys.meta_path.append(editable)")
    assert run_cells("import tcgl_jax; print(tcgl_jax.__file__)").stdout == "None\n"
    assert run_cells(read_install_cell(), "import tcgl_jax; print(tcgl_jax.__version__)").stdout == "clone\n"


def test_install_cell_requests_restart_after_replacing_imported_package(empty_environment, tmp_path):
    site_packages, run_cells = empty_environment
    old_wheel = write_wheel(tmp_path, "numpy", "1")
    write_wheel(tmp_path, "numpy", "2")
    with zipfile.ZipFile(old_wheel) as wheel:
        wheel.extractall(site_packages)
    (site_packages / "numpy-1.dist-info/RECORD").write_text("numpy/__init__.py,,\nnumpy-1.dist-info/METADATA,,\n")
    source = read_install_cell_with_source(write_wheel(tmp_path, "tcgl_jax", "9", "numpy>=2"))
    assert "Restart the runtime, which has the old numpy." in run_cells("import numpy", source).stderr
    assert run_cells(source, "import numpy; print(numpy.__version__)").stdout == "2\n"


def test_install_cell_reports_pip_error_and_can_be_retried(empty_environment, tmp_path):
    _, run_cells = empty_environment
    source = read_install_cell_with_source(write_wheel(tmp_path, "tcgl_jax", "9", "numpy"))
    assert "No matching distribution found for numpy" in run_cells(source).stderr
    write_wheel(tmp_path, "numpy", "2")
    assert run_cells(source).stdout == "Installed.\n"


@pytest.mark.parametrize(
    ("installed_names", "tensorflow", "cuda"),
    [
        ((), "tensorflow", "cuda13"),
        (("tensorflow", "jax-cuda12-plugin"), "tensorflow", "cuda12"),
        (("tensorflow-cpu", "jax-cuda13-plugin"), "tensorflow-cpu", "cuda13"),
    ],
)
def test_setup_py_requires_installed_tensorflow_and_cuda_variants(empty_environment, installed_names, tensorflow, cuda):
    site_packages, run_cells = empty_environment
    for name in installed_names:
        write_metadata(site_packages, name, "1")
    (site_packages / "setuptools.py").write_text(
        "import json\ndef setup(**kwargs): print(json.dumps(kwargs))\ndef find_packages(**_): return []"
    )
    # pip's build isolation removes site-packages from sys.path.
    setup_path = str(REPOSITORY_ROOT / "setup.py")
    code = f"import runpy, setuptools, sys; sys.path.pop(); runpy.run_path({setup_path!r})"
    setup_arguments = json.loads(run_cells(code).stdout)
    package_names = {re.match(r"[\w-]+", line)[0] for line in setup_arguments["install_requires"]}
    assert package_names & {"tensorflow", "tensorflow-cpu"} == {tensorflow}
    assert setup_arguments["extras_require"]["cuda"] == [f"jax[{cuda}]"]
