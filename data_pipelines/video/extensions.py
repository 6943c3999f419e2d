"""The file name suffixes of videos and images."""

import posixpath

VIDEO_SUFFIXES = frozenset(
    ".264 .265 .3g2 .3gp .3gp2 .3gpp .amv .apng .asf .av1 .avc .avi .dav .dif .divx .dv .dvr-ms .f4v .flv .gif .h263 "
    ".h264 .h265 .hevc .insv .ivf .m1v .m2p .m2t .m2ts .m2v .m4v .mj2 .mjpeg .mjpg .mk3d .mkv .mod .mov .mp2v .mp4 "
    ".mp4v .mpe .mpeg .mpg .mpv .mqv .mts .mxf .nut .obu .ogm .ogv .qt .rm .rmvb .tod .tp .trp .ts .vc1 .vob .vro "
    ".webm .wmv .wtv .xvid .y4m".split()
)
IMAGE_SUFFIXES = frozenset(".avif .bmp .jfif .jpe .jpeg .jpg .png .tif .tiff .webp".split())


def is_video_name(name: str) -> bool:
    """Returns whether `name` ends in one of `VIDEO_SUFFIXES`, ignoring case."""
    return posixpath.splitext(name)[1].lower() in VIDEO_SUFFIXES
