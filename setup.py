"""Packaging. It selects the TensorFlow build and the CUDA plugin that the target environment already has."""

import site
import sys
from importlib.metadata import distributions
from pathlib import Path

from setuptools import find_packages, setup

# configs/ and data_pipelines/ install inside tcgl_jax. In a checkout, symbolic links put them there.
_PACKAGE_DIRECTORIES = {f"tcgl_jax.{name}": name for name in ("configs", "data_pipelines")}


def _is_installed(name: str) -> bool:
    """Returns whether the target environment has `name`. Build isolation removes that environment from `sys.path`."""
    directories = site.getsitepackages()
    if sys.prefix == sys.base_prefix:  # Not a virtual environment.
        directories.append(site.getusersitepackages())
    return any(distributions(name=name, path=directories))


# Both TensorFlow builds work. They install the same files, so installing one over the other breaks both.
_TENSORFLOW = "tensorflow-cpu" if _is_installed("tensorflow-cpu") and not _is_installed("tensorflow") else "tensorflow"
# JAX's two CUDA plugins claim the same platform, so only one may be installed.
_CUDA = "cuda12" if _is_installed("jax-cuda12-plugin") and not _is_installed("jax-cuda13-plugin") else "cuda13"

setup(
    name="tcgl_jax",
    version="0.3.0",
    description="Self-supervised video representations (TCGL), search and few-shot recognition (TARN), on JAX",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.13",  # Colab's. `.python-version` has the latest for which TensorFlow has a build
    packages=sorted(
        {*find_packages(include=["tcgl_jax", "tcgl_jax.*"])}
        | {f"tcgl_jax.{name}" for name in find_packages(include=["configs", "data_pipelines*"])}
    ),
    package_dir=_PACKAGE_DIRECTORIES,
    package_data={"tcgl_jax": ["py.typed"], "tcgl_jax.reports": ["*.html"], "tcgl_jax.server": ["*.html", "page/*"]},
    entry_points={"console_scripts": ["tcgl = tcgl_jax.cli:command"]},
    # The lower bounds admit what Colab has, where replacing a package can break others or force a restart.
    install_requires=[
        "av>=19.2,<20",
        "etils[epath]>=1.14,<2",
        "fastapi>=0.120,<1",
        "filelock>=3.20,<5",
        "flax>=0.12.12,<0.13",  # Colab's 0.11 calls a function that JAX 0.11 removed
        "gcsfs>=2025.12",  # For gs:// paths. Orbax 0.12.8 does not depend on it
        "huggingface_hub>=1.33,<3",
        "importlib_resources",  # tensorflow-datasets imports it without declaring it
        "jax>=0.11.1,<0.13",
        "jinja2>=3.1,<4",
        "jraph==0.0.6.dev0",
        "loky>=3.5,<4",
        "matplotlib>=3.10,<4",
        "ml-collections>=1.1,<2",
        "numpy>=2.1.3,<2.6",  # TensorFlow 2.22 fails to import with 2.6
        "optax>=0.2.8,<0.3",
        "orbax-checkpoint>=0.12.8,<0.13",
        "pillow>=11.3,<14",
        "platformdirs>=4.13,<5",
        "safetensors>=0.8,<1",
        "scipy>=1.16.3,<2",
        "sentencepiece>=0.2.1,<0.3",
        "tensorboard>=2.20,<3",
        f"{_TENSORFLOW}>=2.20,<2.23",
        "tensorflow-datasets>=4.9.10,<4.10",
        "threadpoolctl>=3.5,<4",
        "tokenizers>=0.23,<2",
        "tqdm>=4.67.3,<5",
        "uvicorn>=0.38,<1",
    ],
    extras_require={
        "cuda": [f"jax[{_CUDA}]"],
        "cuda12": ["jax[cuda12]"],
        "tpu": ["jax[tpu]"],
        # Reference implementations for slow tests and benchmarks, and drivers for the browser and the notebooks.
        "reference": [
            "faiss-cpu",
            "ipykernel",
            "nbclient",
            "opencv-python-headless",
            "openvino",
            "playwright",
            "psutil",
            "torch>=2.10",
            "transformers>=5.27,<6",
        ],
        "dev": ["hypothesis", "import-linter", "mypy", "pdoc", "pytest", "pytest-xdist", "ruff"],
    },
)
