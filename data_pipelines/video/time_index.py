"""Maps presentation times to frame indices, for frames that are stored without their timestamps."""

import bisect
import operator
from collections.abc import Sequence

MAX_DRIFT_SECONDS = 0.15

# Pairs of (frame index, seconds). Frame times are extrapolated from the latest anchor at a constant frame rate.
# The first anchor, (0, 0), is implicit.
TimeAnchors = Sequence[Sequence[float]]


def compute_time_anchors(
    start_times: Sequence[float], frame_rate: float, is_resampled: bool, end_seconds: float
) -> list[tuple[int, float]]:
    """Places an anchor wherever extrapolation would drift from the true time.

    Args:
        start_times: Each stored frame's presentation time in seconds.
        frame_rate: The frame rate used for extrapolation.
        is_resampled: Whether the frames were resampled, which allows one more frame of drift.
        end_seconds: The end of the last frame.

    Returns:
        The anchors. There are none unless the video starts late, pauses or changes its frame rate.
    """
    tolerance_seconds = MAX_DRIFT_SECONDS + (1 / frame_rate if is_resampled else 0)
    anchors = []
    anchor_index, anchor_seconds = 0, 0.0
    for index, seconds in enumerate([*start_times, end_seconds]):
        is_repeated_frame = index > 0 and seconds == start_times[index - 1]
        extrapolated_seconds = anchor_seconds + (index - anchor_index) / frame_rate
        if not is_repeated_frame and abs(extrapolated_seconds - seconds) > tolerance_seconds:
            anchor_index, anchor_seconds = index, seconds
            anchors.append((index, seconds))
    return anchors


def find_frame_range(start: float, end: float, anchors: TimeAnchors, frame_rate: float, frame_count: int) -> range:
    """Finds the frames that are displayed in a time range.

    Args:
        start: The start in seconds.
        end: The end in seconds, which may be infinite.
        anchors: The result of `compute_time_anchors`.
        frame_rate: The frame rate that `anchors` was computed with.
        frame_count: The number of stored frames.

    Returns:
        The frame indices, which may be an empty range.
    """

    def find_frame_index(seconds: float, is_end: bool) -> int:
        search = bisect.bisect_left if is_end else bisect.bisect_right
        next_anchor = search(anchors, seconds, key=operator.itemgetter(1))
        anchor_index, anchor_seconds = anchors[next_anchor - 1] if next_anchor else (0, 0)
        max_index: float = frame_count
        if next_anchor < len(anchors):
            # The frame before the next anchor stays on display until that anchor's time.
            next_index, _ = anchors[next_anchor]
            max_index = next_index if is_end else max(0, next_index - 1)
        return round(min(max_index, anchor_index + (seconds - anchor_seconds) * frame_rate))

    return range(find_frame_index(start, is_end=False), find_frame_index(end, is_end=True))
