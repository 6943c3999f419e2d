import itertools

import numpy as np
import pytest

from tcgl_jax.encoders.calibration import Calibration
from tcgl_jax.index.database import open_database
from tcgl_jax.index.search import SearchQuery, find_best_moments
from tcgl_jax.index.video_rows import FileVersion, read_file_state
from tcgl_jax.utils.arrays import l2_normalize

LETTER_VECTORS = dict(zip("abcdefgh", np.eye(8), strict=True))


def search_timeline(directory, timeline):
    """Indexes one synthetic video, and returns the hits for the letter "a".

    Each letter of `timeline` is 2.5 seconds, and has its own orthogonal embedding. Four letters make a segment, and
    four spaces make a segment that is not indexed.
    """
    all_segments = [timeline[start : start + 4] for start in range(0, len(timeline), 4)]
    segments = {index: letters for index, letters in enumerate(all_segments) if letters.strip()}
    times = 10.0 * np.array([(index, index + 1) for index in segments])
    features = np.array([[LETTER_VECTORS[letter] for letter in letters] for letters in segments.values()])
    features += np.random.default_rng(0).normal(0, 0.05, features.shape)
    query = SearchQuery(LETTER_VECTORS["a"].astype(np.float32), Calibration(0.5, 0.1))
    (directory / "a.mp4").touch()
    with open_database(directory) as database:
        database.update_metadata(root=str(directory), parts=4)
        database.add_video("a.mp4", FileVersion(read_file_state(directory / "a.mp4"), digest=""), times, features)
        database.commit()
        return find_best_moments(database, query, l2_normalize, k=9, one_per_file=False)


@pytest.mark.parametrize(
    ("timeline", "expected_ranges"),
    [
        ("bbbaaaaaaccc", [(7.5, 22.5)]),
        ("baabbbbbcccaaaad", [(2.5, 7.5), (27.5, 37.5)]),
        ("aaaaabaaaacc", [(0, 25)]),
        ("aaaa    aaab", [(0, 10), (20, 27.5)]),
        pytest.param("b" * 9 + "a" * 400 + "ccc", [(22.5, 1022.5)], id="longer_than_initial_window"),
        ("aaaa", [(0, 10)]),
        ("bbbbcccc", []),
    ],
)
def test_find_best_moments_returns_disjoint_matching_ranges(tmp_path, timeline, expected_ranges):
    hits = sorted(search_timeline(tmp_path, timeline), key=lambda hit: hit.start)
    assert [(hit.start, hit.end) for hit in hits if hit.score > 0.5] == expected_ranges
    assert all(hit.end < next_hit.start for hit, next_hit in itertools.pairwise(hits))
