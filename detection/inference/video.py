"""Reads and writes video through PyAV. Frames are read as a player shows them: upright, and with square pixels."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

from detection.data.images import MAX_PIXELS
from detection.errors import InputError

CLOCK = Fraction(1, 90_000)  # seconds in one tick of a written video's time stamps
DEFAULT_RATE = Fraction(25)
MAX_PIXEL_ASPECT = 16
FORMATS_WITH_A_DURATION = {"mp4", "matroska"}  # in other formats, FFmpeg may only estimate it


class Frame(NamedTuple):
    pixels: np.ndarray  # (height, width, 3) uint8 RGB
    seconds: float


class Orientation(NamedTuple):
    """The steps, in order, from stored pixels to those that are shown. Phones record sideways, and selfies mirrored."""

    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False

    @classmethod
    def of(cls, frame: Any) -> "Orientation":
        """Returns what a frame's display matrix says: the point (x, y) is shown at (a x + c y, b x + d y)."""
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return cls()
        a, b, _, c, d, *_ = struct.unpack("9i", bytes(matrix))
        if abs(b) > abs(a):
            return cls(transpose=True, flip_x=c < 0, flip_y=b < 0)
        return cls(transpose=False, flip_x=a < 0, flip_y=d < 0)

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        """Returns (height, width, 3) stored pixels as they are shown."""
        if self.transpose:
            pixels = pixels.transpose(1, 0, 2)
        if self.flip_x:
            pixels = pixels[:, ::-1]
        if self.flip_y:
            pixels = pixels[::-1]
        return np.ascontiguousarray(pixels)


class Video:
    """A video file. `length` is its number of frames, if it states one, and `rate` is their number in a second."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self.opened() as stream:
            self.length = stream.frames or None
            self.rate = stream.average_rate or DEFAULT_RATE
            self.pixel_aspect = stream.sample_aspect_ratio or 1  # a stored pixel's width over its height
        if not 1 / MAX_PIXEL_ASPECT <= self.pixel_aspect <= MAX_PIXEL_ASPECT:
            raise InputError(f"the video is damaged: it gives its pixels an aspect of {self.pixel_aspect}", path)

    @contextmanager
    def opened(self) -> Iterator[Any]:
        """Yields the video stream, and turns failures to read it into InputError."""
        try:
            file = self.path.open("rb")  # and not by name, which FFmpeg could take for a URL
        except OSError as error:
            raise InputError(error.strerror or str(error), self.path) from error
        try:
            with file, av.open(file) as container:
                if not container.streams.video:
                    raise InputError("it has no video in it", self.path)
                stream = container.streams.video[0]
                if stream.codec_context is None:
                    raise InputError("the video is in a codec that PyAV can't decode", self.path)
                stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
                yield stream
        except (av.FFmpegError, OSError) as error:
            message = f"the video is empty, cut off, damaged or in an unknown format ({error.strerror})"
            raise InputError(message, self.path) from error

    def frames(self) -> Iterator[Frame]:
        """Yields each frame with its time. If the file is cut off, it raises after the frames that are there."""
        orientation = None
        converter = VideoReformatter()  # one for all the frames, since setting it up takes longer than using it
        for number, frame in enumerate(self.decoded_frames()):
            orientation = orientation or Orientation.of(frame)
            width = max(round(frame.width * self.pixel_aspect), 1)
            pixels = converter.reformat(frame, width, frame.height, "rgb24").to_ndarray()
            seconds = float(number / self.rate) if frame.time is None else frame.time
            yield Frame(orientation.apply(pixels), seconds)

    def decoded_frames(self) -> Iterator[Any]:
        """Yields PyAV's frames."""
        with self.opened() as stream:
            stream.codec_context.thread_type = "AUTO"
            container = stream.container
            count = 0
            end = 0.0  # of the sound too, which counts towards the file's duration
            for packet in container.demux():
                if packet.pts is not None and packet.time_base:
                    end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
                if packet.stream.index == stream.index:
                    for frame in packet.decode():
                        count += 1
                        yield frame
            if count == 0:
                raise InputError("the video has no frame that can be decoded", self.path)
            # FFmpeg takes the end of a file that is cut off for the end of the video.
            if container.duration and FORMATS_WITH_A_DURATION & set(container.format.name.split(",")):
                duration = container.duration / av.time_base
                if count != self.length and end < duration - max(3 / self.rate, 0.01 * duration):
                    raise InputError(f"the video is cut off after {end:.1f} of its {duration:.1f} seconds", self.path)


class VideoWriter:
    """Writes H.264 in an MP4 file, whose size is that of the first frame."""

    def __init__(self, path: Path, rate: Fraction) -> None:
        self.container = av.open(str(path.absolute()), "w")
        self.stream = self.container.add_stream("h264", rate, {"preset": "veryfast"})
        self.stream.codec_context.time_base = CLOCK
        self.stream.codec_context.thread_type = "AUTO"
        self.last_tick = -1

    def write(self, image: Image.Image, seconds: float) -> None:
        """Adds a frame at its own time, since phones record at a rate that varies."""
        if self.last_tick < 0:  # H.264 needs even sides
            self.stream.codec_context.width = image.width + image.width % 2
            self.stream.codec_context.height = image.height + image.height % 2
        self.last_tick = max(round(seconds / CLOCK), self.last_tick + 1)
        frame = av.VideoFrame.from_numpy_buffer(np.asarray(image), "rgb24")
        frame.pts = self.last_tick
        frame.time_base = CLOCK
        with encoding_errors():
            self.container.mux(self.stream.encode(frame))

    def close(self) -> None:
        with encoding_errors(), self.container:
            if self.last_tick >= 0:
                self.container.mux(self.stream.encode())


@contextmanager
def encoding_errors() -> Iterator[None]:
    """Turns the encoder's refusals, such as of a frame that is too large, into OSError, like any failure to write."""
    try:
        yield
    except av.FFmpegError as error:
        raise OSError(f"the video could not be encoded: {error.strerror}") from error
