"""Tests that the manual refers only to tests, links and source files that exist."""

import re

import pytest

from tests.support import REPOSITORY_ROOT, read_results, start_main, wait_for_exit

PAGES = sorted([*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/*.md")])


def list_anchors(page):
    """Returns the anchor that GitHub generates for each heading of `page`."""
    headings = re.findall(r"(?m)^#+ (.+)$", page.read_text())
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_guarantees_name_existing_tests():
    test_source = "".join(path.read_text() for path in REPOSITORY_ROOT.glob("tests/**/*.py"))
    test_names = re.findall(r"`(test_\w+)`", (REPOSITORY_ROOT / "docs/guarantees.md").read_text())
    assert test_names
    assert [name for name in test_names if f"def {name}(" not in test_source] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in list_anchors(target), path


def test_architecture_page_lists_every_package():
    text = (REPOSITORY_ROOT / "docs/architecture.md").read_text()
    packages = [
        path.parent
        for pattern in ("*", "*/*")
        for path in (REPOSITORY_ROOT / "tcgl_jax").glob(f"{pattern}/__init__.py")
    ]
    assert packages
    assert [package.name for package in packages if f"{package.name}/`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_named_source_files_exist(page):
    source_paths = [
        path.as_posix()
        for directory in ("tcgl_jax", "data_pipelines", "configs", "benchmarks", "tests")
        for path in (REPOSITORY_ROOT / directory).rglob("*.py")
    ]
    for name in re.findall(r"`([\w/]+\.py)`", page.read_text()):
        assert any(path.endswith(f"/{name}") for path in source_paths), name


@pytest.mark.slow
def test_extension_examples_run(tiny_overrides, tmp_path):
    backbone_source, encoder_source, task_source = re.findall(
        r"```python\n(.*?)```", (REPOSITORY_ROOT / "docs/extending.md").read_text(), re.DOTALL
    )
    (tmp_path / "backbone.py").write_text(backbone_source)
    (tmp_path / "task.py").write_text(encoder_source + task_source)

    wait_for_exit(start_main(tmp_path / "backbone.py", tmp_path / "pretrained", tiny_overrides))
    wait_for_exit(start_main(tmp_path / "task.py", tmp_path / "norms", tiny_overrides | {"encoder": "mean_color"}))

    assert read_results(tmp_path / "pretrained")["best_step"] > 0
    assert 0 < float(read_results(tmp_path / "norms")["mean_norm"]) < 3**0.5  # The norm of white.
