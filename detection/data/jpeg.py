"""Reads a JPEG's structure without decoding it, which makes checking a large data set several times faster.

A JPEG is a series of segments, each opened by a marker: the byte 0xFF and a code. A baseline JPEG has its tables and
its size in the first segments, then one scan of compressed pixels, then the end marker. Other kinds are left to Pillow.
"""

import re
import struct

START_OF_IMAGE = b"\xff\xd8"
END_OF_IMAGE = b"\xff\xd9"
START_OF_SCAN = 0xDA
# The baseline frame, Huffman tables, quantization tables, restart interval, comment, and applications' segments.
HEADER_SEGMENTS = {0xC0, 0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)}

# Inside a scan, 0xFF is followed by 0x00 (a data byte) or by 0xD0 to 0xD7 (a restart). Any other code ends the scan.
MARKER_AFTER_SCAN = re.compile(rb"\xff[^\x00\xd0-\xd7]")


def header_length(content: bytes) -> int | None:
    """Returns the number of bytes before the scan, or None unless `content` starts with a baseline JPEG's header."""
    if not content.startswith(START_OF_IMAGE):
        return None
    position = len(START_OF_IMAGE)
    while position + 4 <= len(content):
        prefix, code, length = struct.unpack_from(">BBH", content, position)
        position += 2 + length
        if prefix == 0xFF and code == START_OF_SCAN:
            return position
        if prefix != 0xFF or code not in HEADER_SEGMENTS:
            return None
    return None


def header_alone(content: bytes) -> bytes | None:
    """Returns the JPEG with its scan taken out, if that scan runs unbroken to the end marker. Otherwise None.

    The decoder gets through any unbroken scan, so the file decodes if this does, and this takes far less time.
    """
    length = header_length(content)
    if length is None:
        return None
    marker = MARKER_AFTER_SCAN.search(content, length)
    if marker is None or marker.group() != END_OF_IMAGE:
        return None
    return content[:length] + END_OF_IMAGE
