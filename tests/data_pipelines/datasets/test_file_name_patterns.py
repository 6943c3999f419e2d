"""Tests for parsing the file names of public datasets."""

import pytest

from tcgl_jax.data_pipelines.datasets.file_name_patterns import infer_group


@pytest.mark.parametrize(
    ("path", "label", "expected_group"),
    [
        ("x/v_JumpRope_g08_c01.avi", "JumpRope", "v_jumprope_g08"),
        ("sit/A_Film_sit_u_nm_np10_ba_med_0.avi", "sit", "a_film"),
        ("-a_cdefghij_000010_000020.mp4", None, "-a_cdefghij"),
        ("holiday_001.mp4", None, None),
        ("GARDEN_CAM1_240131_093000.mp4", None, None),
    ],
)
def test_infer_group_recognizes_public_dataset_names(path, label, expected_group):
    assert infer_group(path, label) == expected_group
