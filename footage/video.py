"""A video file to its frames, each with its time. What decodes is trusted; headers and clocks are not."""

import io
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from statistics import median
from typing import Any

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from PIL import Image, ImageOps

from ..config import MAX_VLM_SIZE
from .account import Account, Timed, check_length, check_size

AHEAD = 4  # frames that are looked at before a jump of the clock is believed
SLOWEST = 30.0  # seconds a frame, of a time-lapse
LONGEST_PAUSE = 12 * 3600  # a transport stream's clock that is set back jumps by up to 26 hours
FORMATS = (
    "mov matroska avi mpegts mpeg asf flv dhav hxvs gif h264 hevc m4v mpegvideo mjpeg jpeg_pipe"
)
PLAIN_COLOURS = (1, 2, 4, 5, 6, 7, 9)  # the colour spaces that FFmpeg can convert


class VideoFile(io.FileIO):
    """Remembers a failed read. FFmpeg would take it for the end of the file, or for damage."""

    error: OSError | None = None

    def read(self, size: int | None = -1) -> bytes:
        try:
            return super().read(size)
        except OSError as error:
            self.error = error
            return b""

    def seek(self, offset: int, whence: int = 0) -> int:
        try:
            return super().seek(offset, whence)
        except OSError:  # a damaged index may point anywhere
            return -1


@contextmanager
def open_container(file: VideoFile, own_fps: float | None = None) -> Iterator[Any]:
    """`own_fps` is the rate of a bare stream that does not state one.

    A fault of the machine raises OSError, and a fault of the file raises ValueError.
    """
    path = Path(str(file.name))
    if path.stem.startswith("init") and any(path.parent.glob("*.m4s")):
        raise ValueError(f"it is the head of .m4s pieces; `cat {path.name} *.m4s` joins them")
    # With no protocol allowed, a playlist cannot make FFmpeg open other files or hosts.
    options = {"protocol_whitelist": "none", "framerate": str(own_fps or 25)}
    # A camera's HTTP stream of JPEGs is read as bare JPEGs, since FFmpeg would else ignore the rate.
    kind = "mjpeg" if b"image/jpeg" in file.read(128).lower() else None
    file.seek(0)
    try:
        with av.open(
            file, "r", kind, container_options=options, metadata_errors="ignore"
        ) as container:
            if container.format.name.split(",")[0] not in FORMATS.split():
                raise ValueError(f"its format, {container.format.long_name}, is not supported")
            yield container
    except av.FFmpegError as error:
        raise ValueError(f"it is damaged, or is no video ({error.strerror})") from None
    finally:
        if file.error:
            raise file.error


def main_track(container: Any) -> Any:
    stream = container.streams.best("video")
    is_cover = stream and stream.disposition & av.stream.Disposition.attached_pic
    if not stream or not stream.codec_context or is_cover:
        raise ValueError("it has no video track")
    return stream


def slices_in(packet: Any) -> int:
    """Of an H.264 key frame in mp4 or mkv, where each unit has 4 bytes of length, and then its type."""
    rest, count = memoryview(packet), 0
    while len(rest) > 4:
        count += rest[4] % 32 == 5
        rest = rest[4 + int.from_bytes(rest[:4]) :]
    return count


class Decoder:
    """The main track's frames with their stamps. A frame that cannot be decoded is None."""

    def __init__(self, container: Any) -> None:
        self.container, self.stream = container, main_track(container)
        self.kind = container.format.name.split(",")[0]
        self.padding = 8192 if self.kind == "asf" else 4096  # bytes that may follow a packet
        self.reached = 0.0  # the latest stamp of any track, since sound may outlast the picture
        self.bytes_read = 0
        self.packets = 0
        self.position = 0  # in the file, of the end of the latest packet
        self.other_pictures = 0  # packets of further video tracks
        self.broken: list[float] = []  # stamps of packets that fail, or follow unreadable bytes

    def declared_length(self) -> float:
        """In seconds, or 0. The formats that are not named here only guess it from their clock."""
        if self.kind == "avi" and self.stream.frames < 2**30:  # else its writer could not set it
            return float(self.stream.frames * self.stream.time_base)
        if self.kind not in ("mov", "matroska", "asf", "flv"):
            return 0.0
        start, duration = (
            (self.container.start_time or 0) / 1e6,
            (self.container.duration or 0) / 1e6,
        )
        return duration - start if duration > start else duration  # some count from 0

    def all_packets(self) -> Iterator[Any]:
        """Up to the end, to where the file makes no sense, or to a track that begins in mid-file."""
        for _ in range(self.container.size // 65536 + 1):
            with suppress(BlockingIOError):  # FFmpeg pauses after each 64 KB that it cannot read
                with suppress(av.InvalidDataError, IndexError):
                    yield from (packet for packet in self.container.demux() if packet.size)
                return

    def own_packets(self) -> Iterator[tuple[float, Any]]:
        expected = 0.0  # where the next packet should begin, at the latest
        for packet in self.all_packets():
            # The cut in an mp4. A decoder's threads would drop the frames before it too.
            if packet.is_corrupt and self.kind == "mov":
                return
            stamp = float(max(packet.dts or 0, packet.pts or 0) * packet.time_base)
            self.reached = max(self.reached, stamp + (packet.duration or 0) * packet.time_base)
            self.bytes_read += packet.size
            self.packets += 1
            self.position = max(self.position, (packet.pos or self.position) + packet.size)
            if packet.pos and self.kind != "avi":  # which fills a pause with empty frames
                if 0 < expected < packet.pos:
                    self.broken.append(stamp)
                expected = max(expected, packet.pos + 1.1 * packet.size + self.padding)
            if packet.stream is self.stream:
                yield stamp, packet
            else:
                self.other_pictures += packet.stream.type == "video"

    def __iter__(self) -> Iterator[tuple[float | None, Any]]:
        for sent, packet in chain(self.own_packets(), [(0.0, None)]):  # None empties the decoder
            if packet and not self.stream.codec_context.is_open:
                # Threads share a frame's slices better than they share frames, but most have only one.
                self.stream.thread_type = "SLICE" if slices_in(packet) > 1 else "AUTO"
            try:
                for frame in self.stream.decode(packet):
                    # AVI stores no display times.
                    ticks = frame.dts if self.kind == "avi" else frame.pts
                    yield None if ticks is None else float(ticks * self.stream.time_base), frame
            except av.FFmpegError:
                self.broken.append(sent)
                yield None, None

    def unread_share(self, file: VideoFile) -> float:
        """The footage that lies after the last packet, as a multiple of what was read."""
        file.seek(self.position)
        blocks = iter(lambda: file.read(2**20), b"")
        # Recorders reserve room with zeros, and transport streams are stuffed with ones.
        unread = sum(len(block.translate(None, b"\x00\xff")) for block in blocks)
        index = self.padding + 16 * self.packets  # which many formats put at the end
        return max(unread - index, 0) / max(self.position, 1)

    def missing_end(self, file: VideoFile) -> float:
        """The seconds that the file declares beyond those that it holds."""
        reached, size = self.reached - (self.container.start_time or 0) / 1e6, self.container.size
        # An AVI's count of frames may lie. FFmpeg lowers `duration` if it is really cut.
        is_hollow = size > 4 / 3 * (self.bytes_read + 64 * self.stream.frames + 16384)
        if self.kind == "avi" and self.stream.duration == self.stream.frames and not is_hollow:
            return 0.0
        if self.kind == "asf" and not self.container.duration:
            file.seek(0)  # FFmpeg forgets the length of one that is cut
            properties = file.read(4096).partition(bytes.fromhex("8ee400c00c205365"))[2]
            return reached * (int.from_bytes(properties[24:32], "little") / size - 1)
        return self.declared_length() - reached


def on_the_clock(decoder: Decoder, account: Account) -> Iterator[tuple[Any, float, float]]:
    """Stamps to each frame's start and end, which only run forward. Gaps go into the account."""
    stream, frames = decoder.stream, iter(decoder)
    steps = deque([1 / float(stream.guessed_rate or stream.average_rate or 25)], maxlen=9)
    coming = deque(islice(frames, AHEAD))
    opening = float((stream.start_time or 0) * stream.time_base)
    first = next((stamp for stamp, _ in coming if stamp is not None), opening)
    if stream.start_time is not None and first > opening + 1:  # the first key frame is lost
        account.add_gap(0, first - opening, is_damage=True)
    now, trusted = account.seconds - steps[0], first - steps[0]  # the latest start, and its stamp
    while coming:
        stamp, frame = coming.popleft()
        coming.extend(islice(frames, 1))
        usual = min(median(steps), SLOWEST)
        longest = max(1.0, 5 * usual)  # a longer step is a pause, or a jump of the clock
        step = usual if stamp is None else stamp - trusted
        later = [one - trusted for one, _ in coming if one is not None]
        is_time_lapse = 0 < step <= SLOWEST and later and abs(later[0] - 2 * step) < step / 4
        if 0 < step <= longest or is_time_lapse:
            steps.append(max(step, 0.001))
        elif -1 <= step <= 0 < max(later, default=1):  # it is stamped out of its order
            step = 0
        elif any(0 < one <= longest + AHEAD * usual < abs(step) for one in later):  # or wrongly
            step = usual
        elif 0 < step < LONGEST_PAUSE:  # the recorder's own pause, unless the file is broken there
            is_damage = any(0 < one - trusted < step + 0.01 for one in decoder.broken)
            held = max(usual, min(steps[-1], account.period))  # a slow frame is still sampled
            account.add_gap(now + held, now + step, is_damage)
        else:  # the clock was set, or stands still
            step, trusted = usual, trusted + step - usual
        now, trusted = now + step, trusted + step
        yield frame, now, now + min(median(steps), SLOWEST)


def timed(file: VideoFile, container: Any, account: Account, threads: int) -> Timed:
    decoder, start, end = Decoder(container), 0.0, 0.0
    check_length(decoder.declared_length())
    decoder.stream.thread_count = min(threads, 4)  # damage at the very end costs a frame for each
    for frame, start, end in on_the_clock(decoder, account):
        if frame is None or frame.is_corrupt:
            account.lost.append((start, end))
        if frame is not None:
            yield frame, start
    yield None, account.held_until(end)
    if decoder.other_pictures > len(container.streams.video):  # more than a cover or a still
        account.remark = "it has a second video track, which is not read: give each its own file"
    filmed = end - account.skipped
    missing = max(decoder.missing_end(file), filmed * decoder.unread_share(file))
    if missing > max(0.25, 3 * (end - start)):
        account.add_gap(end, end + missing, is_damage=True)


def converter(container: Any) -> Callable[[Any], Image.Image]:
    """Turns decoded frames into upright RGB images, no larger than anything needs."""
    pixel_shape = float(main_track(container).sample_aspect_ratio or 1)  # width / height
    # Setting one up costs more than a frame, and the two steps are quicker apart than together.
    scaler, colourer = (av.video.reformatter.VideoReformatter() for _ in range(2))

    def convert(frame: Any) -> Image.Image:
        check_size(frame.width, frame.height)
        if frame.colorspace not in PLAIN_COLOURS and not frame.format.is_rgb:
            frame.colorspace = 2  # unspecified: near enough
        scale = min(1, MAX_VLM_SIZE / max(frame.width, frame.height))
        size = max(1, round(frame.width * scale)), max(1, round(frame.height * scale))
        pixel_format = (
            "rgb24" if frame.format.has_palette else None
        )  # FFmpeg cannot write a palette
        scaled = scaler.reformat(frame, *size, pixel_format, interpolation="AREA", threads=1)
        plane = colourer.reformat(scaled, format="rgb24", threads=1).planes[0]
        image = Image.frombytes("RGB", size, memoryview(plane), "raw", "RGB", plane.line_size)
        image.info["pixel_shape"] = pixel_shape ** (-1 if frame.rotation % 180 else 1)
        return upright(image, frame)

    return convert


def upright(image: Image.Image, frame: Any) -> Image.Image:
    """Turned and mirrored as the frame's display matrix says."""
    # frame.side_data would make a reference cycle, which holds the frame in memory.
    side_data = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if side_data is None:
        return image
    matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)
    if np.linalg.det(matrix[:2, :2]) < 0:
        image = ImageOps.flip(image)
    return image.rotate(frame.rotation, expand=True)
