"""Decodes a video file with FFmpeg, through PyAV. It trusts the decoded frames over the headers."""

import errno
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from PIL import Image, ImageOps

from ..config import MAX_VLM_SIZE
from ..runtime import processes
from .coverage import check_size
from .packets import Packets

# FFmpeg's names of the containers and raw streams that are read.
FORMATS = (
    "mov matroska avi mpegts mpeg asf flv dhav hxvs gif h264 hevc m4v mpegvideo mjpeg jpeg_pipe"
)
CONVERTIBLE_COLOURS = (1, 2, 4, 5, 6, 7, 9)  # the colour spaces that FFmpeg can turn into RGB
KEY_FRAME_SLICE = 5  # the type of the H.264 units (NAL units) that hold a key frame's slices


class VideoFile(io.FileIO):
    """A file object that catches and remembers read errors, so that `open_container` can raise them.

    FFmpeg would mistake such an error, or Ctrl-C, for the end of the file or for damage.
    """

    error: BaseException | None = None

    def read(self, size: int | None = -1) -> bytes:
        try:
            return b"" if self.error else super().read(size)
        except (OSError, KeyboardInterrupt) as error:
            self.error = error
            return b""

    def seek(self, offset: int, whence: int = 0) -> int:
        try:
            return super().seek(offset, whence)
        except OSError as error:
            # EINVAL means that a damaged file gave a bad offset. Any other error is the disk's.
            if error.errno != errno.EINVAL:
                self.error = error
            return -1


@contextmanager
def open_container(file: VideoFile, source_fps: float | None = None) -> Iterator[Any]:
    """Open the file with FFmpeg. `source_fps` is the rate of a raw stream that does not state one.

    A fault of the machine raises OSError or MemoryError, and a fault of the file ValueError.
    """
    path = Path(str(file.name))
    if path.stem.startswith("init") and any(path.parent.glob("*.m4s")):
        raise ValueError(
            "it is only a header: join it and its .m4s pieces, in order, into one file"
        )
    # With no protocol allowed, a playlist cannot make FFmpeg open other files or hosts.
    options = {"protocol_whitelist": "none", "framerate": str(source_fps or 25)}
    # A camera's HTTP stream of JPEGs is read as raw MJPEG, or FFmpeg would ignore the rate.
    forced_format = "mjpeg" if b"image/jpeg" in file.read(128).lower() else None
    file.seek(0)
    try:
        with av.open(
            file, "r", forced_format, container_options=options, metadata_errors="ignore"
        ) as container:
            if container.format.name.split(",")[0] not in FORMATS.split():
                raise ValueError(f"its format, {container.format.long_name}, is not supported")
            yield container
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):  # a damaged header can also ask for too much
            np.empty(2**30, np.uint8)  # raises MemoryError if the memory really is short
        raise ValueError(f"it is damaged, or is not a video ({error.strerror})") from None
    finally:
        processes.raise_if_interrupted()  # a signal may also strike just outside VideoFile's `try`
        if file.error:
            raise file.error


def main_track(container: Any) -> Any:
    stream = container.streams.best("video")
    is_cover = stream and stream.disposition & av.stream.Disposition.attached_pic
    if not stream or not stream.codec_context or is_cover:
        raise ValueError("it has no video track")
    return stream


def count_slices(packet: Any) -> int:
    """Count the slices of an H.264 key frame from mp4 or mkv.

    The packet is a series of units. Each begins with 4 bytes of length, and then a byte with its type.
    """
    rest, count = memoryview(packet), 0
    while len(rest) > 4:
        count += rest[4] % 32 == KEY_FRAME_SLICE
        rest = rest[4 + int.from_bytes(rest[:4]) :]
    return count


class Decoder:
    """Iterates over the main track's timestamps and frames. A frame that cannot be decoded is None."""

    def __init__(self, file: VideoFile, container: Any, threads: int = 1) -> None:
        self.stream = main_track(container)
        # Each thread holds an unfinished frame, which is lost if the file ends in damage. So use few.
        self.stream.thread_count = min(threads, 4)
        self.packets = Packets(file, container, self.stream)

    def __iter__(self) -> Iterator[tuple[float | None, Any]]:
        for timestamp, packet in self.packets:
            yield from self.decode(packet, timestamp) if packet else [(None, None)]
        yield from self.decode(None, 0.0)  # None flushes the frames that the decoder still holds

    def decode(self, packet: Any, timestamp: float) -> Iterator[tuple[float | None, Any]]:
        if packet and not self.stream.codec_context.is_open:
            # Threads decode fastest if they can share the slices of one frame.
            self.stream.thread_type = "SLICE" if count_slices(packet) > 1 else "AUTO"
        try:
            for frame in self.stream.decode(packet):
                # AVI stores no pts.
                ticks = frame.dts if self.packets.format == "avi" else frame.pts
                yield None if ticks is None else float(ticks * self.stream.time_base), frame
        except MemoryError:
            raise
        except av.FFmpegError:
            # FFmpeg may report a lack of memory as bad data. In that case, this raises MemoryError.
            np.empty((self.stream.height, self.stream.width, 8), np.uint8)
            self.packets.damaged_at.append(timestamp)
            yield None, None


def image_converter(stream: Any) -> Callable[[Any], Image.Image]:
    """A function from decoded frames to upright RGB images, no larger than a VLM is ever shown."""
    pixel_shape = float(stream.sample_aspect_ratio or 1)  # a pixel's width / height
    # Reformatters are slow to set up, so they are reused. Scaling and converting are faster as two steps.
    scaler, colour_converter = (av.video.reformatter.VideoReformatter() for _ in range(2))

    def convert(frame: Any) -> Image.Image:
        check_size(frame.width, frame.height)
        if frame.colorspace not in CONVERTIBLE_COLOURS and not frame.format.is_rgb:
            frame.colorspace = 2  # "unspecified", which is close enough
        scale = min(1, MAX_VLM_SIZE / max(frame.width, frame.height))
        size = max(1, round(frame.width * scale)), max(1, round(frame.height * scale))
        # FFmpeg cannot scale a paletted frame into another paletted one.
        pixel_format = "rgb24" if frame.format.has_palette else None
        scaled = scaler.reformat(frame, *size, pixel_format, interpolation="AREA", threads=1)
        plane = colour_converter.reformat(scaled, format="rgb24", threads=1).planes[0]
        image = Image.frombytes("RGB", size, memoryview(plane), "raw", "RGB", plane.line_size)
        image.info["pixel_shape"] = 1 / pixel_shape if frame.rotation % 180 else pixel_shape
        return upright(image, frame)

    return convert


def upright(image: Image.Image, frame: Any) -> Image.Image:
    """Rotate and mirror the image as the frame's display matrix says."""
    # frame.side_data would make a reference cycle, which holds the frame in memory.
    side_data = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if side_data is None:
        return image
    matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)
    if np.linalg.det(matrix[:2, :2]) < 0:  # a mirror
        image = ImageOps.flip(image)
    return image.rotate(frame.rotation, expand=True)
