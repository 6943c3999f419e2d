"""The keys by which the feature cache identifies a sampling spec and a segmentation.

The strings here are a stored format. They do not follow the names of classes or fields, and changing one orphans every
user's cached features. A new field must be appended only when it differs from the value that it had implicitly.
"""

from tcgl_jax.data_pipelines.datasets.catalog import TimeRange
from tcgl_jax.data_pipelines.sampling.specs import (
    ClipSamplingSpec,
    FrameSampler,
    JpegSamplingSpec,
    MultiClipSampler,
    TiledSamplingSpec,
    UniformSampler,
    WindowSampler,
)
from tcgl_jax.data_pipelines.video.formats import FrameFormat

_STORED_SPEC_NAMES = {
    ClipSamplingSpec: "Reading",
    TiledSamplingSpec: "WholeReading",
    JpegSamplingSpec: "PreparedReading",
}


def _format_record(record_name: str, fields: dict[str, object]) -> str:
    assignments = ", ".join(f"{key}={value}" for key, value in fields.items())
    return f"{record_name}({assignments})"


def _format_frame_format(frame_format: FrameFormat) -> str:
    fields: dict[str, object] = {
        "frame_rate": frame_format.frame_rate,
        "short_side": frame_format.short_side,
        "squash_width": frame_format.squash_width,
    }
    return _format_record("FrameFormat", fields)


def _format_sampler(sampler: FrameSampler) -> str:
    fields: dict[str, object] = {"frames": sampler.frame_count}
    match sampler:
        case MultiClipSampler():
            record_name = "EvenClips"
            fields["count"] = sampler.clip_count
        case WindowSampler():
            record_name = "Windows"
            fields |= {"most": sampler.max_clips, "stride": sampler.stride}
        case UniformSampler():
            record_name = "Spread"
            fields |= {"most": sampler.max_clips, "window_seconds": sampler.window_seconds}
        case _:
            raise TypeError(f"No cache key is defined for the sampler {sampler!r}.")
    if not isinstance(sampler, UniformSampler) and sampler.keep_speed:
        fields["keeps_speed"] = True
    return _format_record(record_name, fields)


def format_sampling_key(sampling_spec: ClipSamplingSpec) -> str:
    """Returns the cache key of everything in `sampling_spec` that determines an encoder's input pixels."""
    fields: dict[str, object] = {
        "frame_format": _format_frame_format(sampling_spec.frame_format),
        "size": sampling_spec.crop_size,
        "sampler": _format_sampler(sampling_spec.sampler),
        "corner": sampling_spec.crop_offset,
    }
    return _format_record(_STORED_SPEC_NAMES[type(sampling_spec)], fields)


def get_segmentation_key(segmentation: TimeRange | float) -> object:
    """Returns the JSON value that identifies a time range, or a segment length in seconds, in format 2."""
    if isinstance(segmentation, TimeRange):
        return [float(segmentation.start), float(segmentation.end), segmentation.may_be_trimmed]
    return float(segmentation)


def get_format_1_segmentation_key(segmentation: TimeRange | float) -> object:
    """Returns the key of `segmentation` in format 1, in which the integer 0 and the float 0.0 were different keys."""
    if isinstance(segmentation, TimeRange):
        return [segmentation.start, segmentation.end, segmentation.may_be_trimmed]
    return segmentation
