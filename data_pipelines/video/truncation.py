"""Detects a file that is shorter than its container declares. FFmpeg decodes such a file without any warning.

Byte sizes are compared and not frame counts, because the headers of intact files often overstate the frame count.
"""

import os
from pathlib import Path
from typing import BinaryIO

# Placeholders from a recorder that could not seek back to write the real size.
_UNKNOWN_SIZES = (0, 0xFFFFFFFF)
# A shortfall of this size or less is missing padding.
_MAX_PADDING_BYTES = 16
_CHUNK_HEADER_BYTES = 8
_MP4_BOX_TYPES = (b"ftyp", b"free", b"wide", b"uuid", b"moov", b"sidx", b"moof", b"mdat")
# Larger declared sizes are implausible, and are treated as unknown.
_MP4_SIZE_LIMIT = 1 << 48
_MATROSKA_SIZE_LIMIT = 1 << 40


def _read_riff_size(file: BinaryIO) -> int:
    """Returns the end offset of the last top-level RIFF chunk."""
    end = 0
    while True:
        header = file.read(_CHUNK_HEADER_BYTES)
        size = int.from_bytes(header[4:], "little")
        if header[:4] != b"RIFF" or size in _UNKNOWN_SIZES:
            return end
        end = file.seek(end + _CHUNK_HEADER_BYTES + size + size % 2)


def _read_mp4_size(file: BinaryIO) -> int:
    """Returns the end offset of the last top-level MP4 or MOV box."""
    end = 0
    while True:
        header = file.read(16)
        if header[4:8] not in _MP4_BOX_TYPES:  # Phones append vendor data that is not a box.
            return end
        size = int.from_bytes(header[:4])
        if size == 1:  # A 64-bit size follows the box type.
            size = int.from_bytes(header[8:])
        if not _CHUNK_HEADER_BYTES <= size < _MP4_SIZE_LIMIT or size in _UNKNOWN_SIZES:
            return end
        end += size
        file_size = file.seek(0, os.SEEK_END)
        file.seek(min(end, file_size))


def _read_matroska_size(file: BinaryIO) -> int:
    """Returns the end offset of the Matroska segment, or 0 if it is unknown."""
    for _ in ("header", "segment"):
        # An element has a 4-byte ID, then a variable-length size whose leading zero bits give its length.
        first_size_byte = file.read(5)[4:]
        size_length = 9 - int.from_bytes(first_size_byte).bit_length()
        value_mask = (1 << 7 * size_length) - 1
        size = int.from_bytes(first_size_byte + file.read(size_length - 1)) & value_mask
        if size == value_mask or size >= _MATROSKA_SIZE_LIMIT:  # All ones means unknown.
            return 0
        file.seek(size, os.SEEK_CUR)
    return file.tell()


_SIZE_READERS_BY_MAGIC = {b"RIFF": _read_riff_size, b"\x1aE\xdf\xa3": _read_matroska_size}


def count_missing_bytes(path: Path) -> int:
    """Returns the bytes missing from the end of an AVI, MP4, MOV, Matroska or WebM file. Other formats give 0."""
    with path.open("rb") as file:
        read_declared_size = _SIZE_READERS_BY_MAGIC.get(file.read(4), _read_mp4_size)
        file.seek(0)
        missing_bytes = read_declared_size(file) - path.stat().st_size
    return missing_bytes if missing_bytes > _MAX_PADDING_BYTES else 0
