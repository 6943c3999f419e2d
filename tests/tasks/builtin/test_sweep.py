import pytest

from tests.support import read_results, run_config


@pytest.mark.slow
def test_sweep_tabulates_each_variant(tiny_overrides, tmp_path):
    overrides = {
        "sweep.groups": "head,frame_sets",
        "sweep.downstream": "linear",
        "model.depth": (0, 0, 0, 0),
        "clip.frames": 2,
    }
    results = run_config("ablations", tiny_overrides | overrides, tmp_path)
    _header, _separator, *lines = (tmp_path / "table.md").read_text().splitlines()
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    # The unnamed rows are invalid variants: 4, 8 and 16 frame-sets do not divide 2 frames.
    assert [name for name, *_ in rows] == ["base", "no_gate", "frame_sets_1", "", "", ""]
    assert results["no_gate.top1"] == read_results(tmp_path / "no_gate/downstream")["top1"]
    _name, _overrides, order_accuracy, chance_accuracy, *_ = rows[1]
    assert order_accuracy == f"{read_results(tmp_path / 'no_gate')['order_accuracy_given_graph']:.1%}"
    assert chance_accuracy == "50.0%"
