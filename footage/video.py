"""Decodes a video file with FFmpeg, through PyAV. It trusts the decoded frames over the headers."""

import errno
import io
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from PIL import Image, ImageOps

from ..config import MAX_VLM_SIZE
from ..runtime import processes
from .coverage import check_size

# FFmpeg's names of the containers and raw streams that are read.
FORMATS = (
    "mov matroska avi mpegts mpeg asf flv dhav hxvs gif h264 hevc m4v mpegvideo mjpeg jpeg_pipe"
)
RAW_STREAMS = ("gif", "h264", "hevc", "m4v", "mpegvideo", "mjpeg", "jpeg_pipe")
# Formats in which a frame's time only follows from the frames before it. A hole leaves no gap there.
WITHOUT_CLOCK = ("avi", *RAW_STREAMS)
# Formats whose packets may lie far apart, with padding, empty chunks or buffered sound between them.
PADDED = ("avi", "mpeg", "mpegts")
PADDING = b"\x00\xff\x47\x1f\x10"  # zeros, and the bytes of a transport stream's null packet
ZEROS = bytes(1024)  # what a lost sector or a patchy copy leaves in a file
CONVERTIBLE_COLOURS = (1, 2, 4, 5, 6, 7, 9)  # the colour spaces that FFmpeg can turn into RGB
KEY_FRAME_SLICE = 5  # the type of the H.264 units (NAL units) that hold a key frame's slices
# The last 8 bytes of the GUID that marks the File Properties header in an ASF (wmv) file.
ASF_FILE_PROPERTIES = bytes.fromhex("8ee400c00c205365")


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
    except MemoryError:  # PyAV's is also an FFmpegError
        raise
    except av.FFmpegError as error:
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
        self.file, self.container, self.stream = file, container, main_track(container)
        # Each thread holds an unfinished frame, which is lost if the file ends in damage. So use few.
        self.stream.thread_count = min(threads, 4)
        self.format = container.format.name.split(",")[0]
        self.padding = 8192 if self.format == "asf" else 4096  # bytes that may follow a packet
        # What has been read so far, of all tracks.
        self.latest_timestamp = 0.0
        self.bytes_read = 0
        self.packets = 0
        self.position = 0  # in the file, where the latest packet ends
        self.other_video_packets = 0
        self.own_packets = self.own_bytes = 0  # of the main track
        self.frames_in_holes = 0  # an estimate, for a format without a clock
        # The latest timestamps of packets that cannot be decoded, or that follow a hole.
        self.damaged_at: deque[float] = deque(maxlen=100)

    @property
    def rate(self) -> float:
        """Frames a second, as far as the headers tell."""
        return float(self.stream.guessed_rate or self.stream.average_rate or 25)

    @property
    def declared_frames(self) -> int:
        # A count of 2**30 or more is a placeholder, which the recorder never filled in.
        return self.stream.frames if self.stream.frames < 2**30 else 0

    def bytes_at(self, position: int, count: int) -> bytes:
        return os.pread(self.file.fileno(), count, position)  # leaves FFmpeg's position alone

    def declared_length(self) -> float:
        """The length in seconds from the file's header, or 0 for a format whose length is a guess."""
        if self.format == "avi":
            return float(self.declared_frames * self.stream.time_base)
        if self.format not in ("mov", "matroska", "asf", "flv"):
            return 0.0
        start = (self.container.start_time or 0) / 1e6
        duration = (self.container.duration or 0) / 1e6
        # In some files, the duration includes the start time.
        return duration - start if duration > start else duration

    def all_packets(self) -> Iterator[Any]:
        """Yield the packets of all tracks, for as long as the file can be parsed."""
        max_tries = self.container.size // 65536 + 1
        for _ in range(max_tries):
            try:
                yield from (packet for packet in self.container.demux() if packet.size)
            except BlockingIOError:  # FFmpeg has skipped 64 KB of damage, and must be asked again
                continue
            except (av.InvalidDataError, IndexError):  # IndexError: a track begins in mid-file
                pass
            return

    def hole_before(self, packet: Any, expected: float) -> int:
        """The bytes that FFmpeg skipped as unreadable, to reach a packet that was `expected` sooner."""
        if not 0 < expected < (packet.pos or 0):
            return 0
        middle = (self.position + packet.pos) // 2
        if self.format in PADDED and self.bytes_at(middle, len(ZEROS)) != ZEROS:
            return 0
        return max(packet.pos - self.position, 0)

    def frames_in(self, size: int) -> int:
        """How many frames would fill this many bytes. Zeros that only pad one frame count as none."""
        at_constant_rate = (self.stream.codec_context.bit_rate or 0) / 8 / self.rate
        return int(size / max(self.own_bytes / max(self.own_packets, 1), at_constant_rate, 1))

    def main_packets(self) -> Iterator[tuple[float, Any, int]]:
        """Each packet of the main track, with its timestamp and the bytes of a hole that no clock shows."""
        expected = 0.0  # the position at which the next packet should begin, at the latest
        hole = 0
        for packet in self.all_packets():
            # In an mp4, a corrupt packet marks a truncated file. Stop here, since decoding that packet
            # would make the decoder discard the frames that it still holds.
            if packet.is_corrupt and self.format == "mov":
                return
            timestamp = float(max(packet.dts or 0, packet.pts or 0) * packet.time_base)
            # A duration counts from dts. With B-frames, a pause's may belong to a frame after it.
            packet_end = float(((packet.dts or 0) + (packet.duration or 0)) * packet.time_base)
            self.latest_timestamp = max(self.latest_timestamp, timestamp, packet_end)
            self.bytes_read += packet.size
            self.packets += 1
            skipped = self.hole_before(packet, expected)
            if self.format in WITHOUT_CLOCK:
                hole += skipped
            elif skipped or packet.is_corrupt:
                self.damaged_at.append(timestamp)
            self.position = max(self.position, (packet.pos or self.position) + packet.size)
            if packet.pos:  # the container's own headers make a packet up to 10% larger in the file
                expected = max(expected, packet.pos + 1.1 * packet.size + self.padding)
            if packet.stream is self.stream:
                yield timestamp, packet, hole
                # In a raw stream, a hole becomes part of the packet in which it begins.
                content = bytes(packet) if self.format in RAW_STREAMS else b""
                hole = content.count(ZEROS) * len(ZEROS)
                if hole and ZEROS in content.rstrip(
                    b"\0"
                ):  # if no packet follows, it is all unread
                    self.position -= packet.size
                self.own_packets += 1
                self.own_bytes += packet.size - hole
            elif packet.stream.type == "video":
                self.other_video_packets += 1

    def __iter__(self) -> Iterator[tuple[float | None, Any]]:
        # A last packet of None flushes the decoder, which then returns the frames that it still holds.
        for timestamp, packet, hole in chain(self.main_packets(), [(0.0, None, 0)]):
            if hole:
                self.frames_in_holes += self.frames_in(hole)
                yield from repeat((None, None), self.frames_in(hole))
            if packet and not self.stream.codec_context.is_open:
                # Threads decode fastest if they can share the slices of one frame.
                self.stream.thread_type = "SLICE" if count_slices(packet) > 1 else "AUTO"
            try:
                for frame in self.stream.decode(packet):
                    ticks = frame.dts if self.format == "avi" else frame.pts  # AVI stores no pts
                    yield None if ticks is None else float(ticks * self.stream.time_base), frame
            except MemoryError:
                raise
            except av.FFmpegError:
                # FFmpeg may report a lack of memory as bad data. In that case, this raises MemoryError.
                np.empty((self.stream.height, self.stream.width, 8), np.uint8)
                self.damaged_at.append(timestamp)
                yield None, None

    def end_of_boxes(self) -> int:
        """Where an mp4's boxes end, or where the first with unread footage begins."""
        start = 0
        while True:
            header = self.bytes_at(start, 16)
            size, kind = int.from_bytes(header[:4]), header[4:8]
            if size == 1:  # a large box has its size after its kind
                size = int.from_bytes(header[8:])
            is_unread = start >= self.position and kind in (b"moof", b"mdat")
            if is_unread or not 8 <= size <= self.container.size - start:
                return max(start, self.position)
            start += size

    def unread_share(self) -> float:
        """The bytes of footage after the last packet that FFmpeg parsed, divided by the bytes before."""
        start = self.position
        # Many formats end with an index. AVI's also has an entry for each empty chunk of a pause.
        index_size = self.padding + 16 * (self.packets + self.declared_frames)
        if self.format == "mov":
            start, index_size = self.end_of_boxes(), self.padding
        self.file.seek(start)
        length = filled = unread = 0
        for block in iter(lambda: self.file.read(2**16), b""):
            length += len(block)
            filled += len(block.translate(None, PADDING))
            # Zeros at the very end are reserved room. Zeros that more footage follows are a hole.
            if filled > index_size and block.strip(PADDING):
                unread = length - index_size
        return unread / max(self.position, 1)

    def missing_seconds(self) -> float:
        """The length that the file declares, minus the length that was read."""
        seconds_read = self.latest_timestamp - (self.container.start_time or 0) / 1e6
        seconds_read += self.frames_in_holes / self.rate
        size = self.container.size
        # An AVI may declare too many frames and still be complete. So it counts as complete if most of
        # its bytes were read, and the file has as many bytes as its header declares.
        if self.format == "avi":
            overhead = 64 * self.stream.frames + 16384  # bytes of index and of headers
            is_mostly_read = self.bytes_read + overhead >= 0.75 * size
            # FFmpeg sets `duration` equal to `frames`, unless the file has fewer bytes than declared.
            if is_mostly_read and self.stream.duration == self.stream.frames:
                index = self.stream.index_entries  # which is still trusted
                return (
                    float(index[-1].timestamp * self.stream.time_base) - seconds_read
                    if index
                    else 0
                )
        # FFmpeg gives no duration for a truncated ASF file, but the file's header has the full size.
        if self.format == "asf" and not self.container.duration:
            properties = self.bytes_at(0, 4096).partition(ASF_FILE_PROPERTIES)[2]
            full_size = int.from_bytes(properties[24:32], "little")
            return seconds_read * (full_size / size - 1)  # assumes a constant bit rate
        return self.declared_length() - seconds_read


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
