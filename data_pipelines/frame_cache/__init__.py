"""The frame cache: videos transcoded to JPEG frames ("prepared frames"), for random access during training."""
