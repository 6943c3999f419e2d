"""Pytest hooks, and the fixtures that several test directories share."""

import logging
import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("schedule_first"))


def _fail_if_skipped_in_ci(report):
    """Turns a skip into a failure in CI. `.ci/run` installs every dependency, so a skip means that one is missing."""
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        report.longrepr = f"No test may skip when CI=true. {report.longrepr[-1]}"
        report.outcome = "failed"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped_in_ci((yield))


@pytest.fixture(scope="session")
def session_directory(tmp_path_factory):
    """A temporary directory that all pytest-xdist workers share."""
    base_directory = tmp_path_factory.getbasetemp()
    return base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory


@pytest.fixture(scope="session", autouse=True)
def _shared_compilation_cache(session_directory):
    """Shares compiled programs among all tests and their subprocesses."""
    import jax

    options = {
        "jax_compilation_cache_dir": str(session_directory / "compiled"),
        "jax_persistent_cache_min_compile_time_secs": 0.3,
        # A size limit makes JAX lock the cache, which concurrent workers need.
        "jax_compilation_cache_max_size": 1 << 32,
    }
    for name, value in options.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


@pytest.fixture(scope="session", autouse=True)
def _session_cache_directory(session_directory):
    """Redirects the user's cache directory, except for the downloaded hub models."""
    user_cache_directory = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()
    os.environ.setdefault("HF_HOME", str(user_cache_directory / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(session_directory / "user_cache")


@pytest.fixture(autouse=True)
def _isolated_cache_and_logger(_session_cache_directory, tmp_path_factory, monkeypatch):
    """Gives each test an empty feature cache, and removes log handlers that hold an earlier test's stream."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("user_cache")))
    monkeypatch.setattr(logging.getLogger("tcgl_jax"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("tcgl_jax"), "propagate", True)


@pytest.fixture(scope="session")
def tiny_hub_directory(session_directory):
    """A directory with tiny seeded models in the Hugging Face layout, named `xclip`, `siglip` and `resnet`."""
    from tcgl_jax.utils.files import get_or_create_directory
    from tests.support import write_tiny_hub

    return get_or_create_directory(session_directory / "hub", write_tiny_hub)


@pytest.fixture
def mock_hub(tiny_hub_directory, monkeypatch):
    """Resolves the pretrained encoder names to the tiny models, and returns the list of names downloaded so far."""
    downloaded_names = []

    def download_model(repository, revision, files):
        name = next(name for name in ("xclip", "siglip", "resnet") if name in repository)
        downloaded_names.append(name)
        return tiny_hub_directory / name

    monkeypatch.setattr("tcgl_jax.encoders.pretrained.hub.download_model", download_model)
    # The tiny X-CLIP reads 4 frames, and SigLIP shares its decoding.
    monkeypatch.setattr("tcgl_jax.encoders.pretrained.siglip._DECODED_FRAME_COUNT", 4)
    return downloaded_names


@pytest.fixture(scope="session")
def real_data_directory():
    """The directory of real videos and annotation files that `TCGL_TEST_DATA` names."""
    if not os.environ.get("TCGL_TEST_DATA"):
        pytest.skip("TCGL_TEST_DATA is not set")
    return Path(os.environ["TCGL_TEST_DATA"])


@pytest.fixture(scope="session")
def tiny_overrides(session_directory):
    """Overrides with which any config runs in seconds, on 60 generated videos."""
    from tcgl_jax.data_pipelines.video.synthetic import get_generated_directory
    from tests.support import TINY_OVERRIDES

    cache_directory = session_directory / "cache"
    return TINY_OVERRIDES | {"data.cache": cache_directory, "data.path": get_generated_directory(cache_directory, 60)}


@pytest.fixture(scope="session")
def pretrained_run(tiny_overrides, session_directory):
    """The directory of a finished tiny pretraining run. Tests must not modify it."""
    from tcgl_jax.utils.files import get_or_create_directory
    from tests.support import run_config

    return get_or_create_directory(
        session_directory / "pretrained", lambda workdir: run_config("pretrain", tiny_overrides, workdir)
    )


@pytest.fixture(scope="session")
def quickstart_run(session_directory):
    """The directory of a finished `quickstart` run, for slow tests."""
    from tcgl_jax.utils.files import get_or_create_directory
    from tests.support import start_main, wait_for_exit

    overrides = {"data.cache": session_directory / "cache"}
    return get_or_create_directory(
        session_directory / "quickstart", lambda workdir: wait_for_exit(start_main("quickstart", workdir, overrides))
    )
