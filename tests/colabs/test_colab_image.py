"""Executes the quickstart notebook, including its install cell, in an environment built like Colab's GPU image."""

import json
import os
import shutil
import subprocess

import pytest

from tests.colabs.notebook_support import reduce_workload, write_fake_nvidia_smi
from tests.support import FIXTURES_DIRECTORY, REPOSITORY_ROOT

pytestmark = pytest.mark.slow

# Colab has one image for each of JAX's CUDA plugins. TCGL_TEST_COLAB selects the image.
TENSORFLOW_VERSION_BY_CUDA = {"cuda12": "2.20.0", "cuda13": "2.21.0"}
# Colab's kernel has imported these before the first cell.
PRELOAD_CELL_SOURCE = "import google.protobuf, matplotlib.pyplot, numpy, pandas, PIL.Image"


def run_command(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=1800, **options)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


def find_python(environment_directory):
    """Returns a Python 3.13 interpreter. If there is none, installs one into `environment_directory`."""
    if os.environ.get("TCGL_TEST_PYTHON313"):
        return os.environ["TCGL_TEST_PYTHON313"]
    # pyenv puts a python3.13 on PATH that fails unless that version is selected.
    if shutil.which("python3.13") and not subprocess.run(["python3.13", "-c", "import ensurepip"]).returncode:
        return "python3.13"
    if not shutil.which("micromamba"):
        pytest.skip("needs python3.13 or micromamba on PATH, or TCGL_TEST_PYTHON313")
    run_command(
        "micromamba",
        "create",
        "-y",
        "-p",
        environment_directory,
        "--override-channels",
        "-c",
        "conda-forge",
        "python=3.13",
    )
    return environment_directory / "bin/python"


def copy_checkout(clone):
    """Like `git clone`, but with the changes that are not yet committed."""
    for name in run_command("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=REPOSITORY_ROOT).split("\0")[:-1]:
        if os.path.lexists(REPOSITORY_ROOT / name):
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY_ROOT / name, clone / name, follow_symlinks=False)


def get_installed_versions(python):
    return {
        row["name"]: row["version"] for row in json.loads(run_command(python, "-m", "pip", "list", "--format=json"))
    }


def get_tensorflow_library_mtimes(environment_directory):
    (package_directory,) = environment_directory.glob("lib/python3.13/site-packages/tensorflow")
    return {path: path.stat().st_mtime_ns for path in package_directory.rglob("*.so*")}


@pytest.fixture
def colab_image(tmp_path, monkeypatch):
    """Yields a virtual environment with Colab's packages, and the name of its CUDA plugin."""
    cuda = os.environ.get("TCGL_TEST_COLAB", "cuda12")
    environment_directory = tmp_path / "image"
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    monkeypatch.setenv("PIP_NO_COMPILE", "0")  # pip reads this as --no-compile, which saves a minute.
    run_command(find_python(tmp_path / "python"), "-m", "venv", environment_directory)
    # The plugin comes without NVIDIA's libraries, which take gigabytes, so JAX falls back to the CPU.
    image_packages = f"tensorflow=={TENSORFLOW_VERSION_BY_CUDA[cuda]}", f"jax[{cuda}-local]"
    run_command(
        environment_directory / "bin/python",
        "-m",
        "pip",
        "install",
        "-r",
        FIXTURES_DIRECTORY / "colab.txt",
        *image_packages,
    )
    write_fake_nvidia_smi(environment_directory / "bin", "13.0")
    monkeypatch.setenv("PATH", f"{environment_directory / 'bin'}{os.pathsep}{os.environ['PATH']}")
    yield environment_directory, cuda
    shutil.rmtree(environment_directory)  # It takes 4 GB, and pytest keeps its last three temporary directories.


def test_quickstart_installs_and_pretrains_without_altering_colab_packages(colab_image, tmp_path):
    environment_directory, cuda = colab_image
    content_directory = tmp_path / "content"
    python = environment_directory / "bin/python"
    copy_checkout(content_directory / "tcgl_jax")
    versions_before = get_installed_versions(python)
    library_mtimes = get_tensorflow_library_mtimes(environment_directory)

    notebook = json.loads((REPOSITORY_ROOT / "colabs/quickstart.ipynb").read_text())
    title, install, *other_cells = notebook["cells"]
    for cell in other_cells:
        cell["source"] = reduce_workload("".join(cell["source"]))
    notebook["cells"] = [
        title,
        install | {"id": "start", "source": PRELOAD_CELL_SOURCE},
        install,
        install | {"id": "again"},
        *other_cells,
    ]
    (content_directory / "quickstart.ipynb").write_text(json.dumps(notebook))
    run_command(
        environment_directory / "bin/jupyter-execute",
        "--inplace",
        "--timeout=1200",
        "quickstart.ipynb",
        cwd=content_directory,
    )

    cells = json.loads((content_directory / "quickstart.ipynb").read_text())["cells"]
    printed = [["".join(output["text"]).strip() for output in cell["outputs"]] for cell in cells[2:4]]
    assert printed == [["Installed."], []]
    assert 0 < json.loads((content_directory / "runs/pretrained/results.json").read_text())["recall_at_1"] <= 1

    versions_after = get_installed_versions(python)
    assert {name for name in versions_before if versions_after.get(name) != versions_before[name]} == {"flax"}
    assert "tensorflow-cpu" not in {name.replace("_", "-") for name in versions_after}
    assert library_mtimes
    assert get_tensorflow_library_mtimes(environment_directory) == library_mtimes
    jax_versions = {
        name.replace("_", "-"): version for name, version in versions_after.items() if name.startswith("jax")
    }
    assert jax_versions == dict.fromkeys(
        ["jax", "jaxlib", f"jax-{cuda}-pjrt", f"jax-{cuda}-plugin"], versions_before["jax"]
    )
    run_command(python, "-m", "pip", "check")
