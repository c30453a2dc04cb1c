"""Reads a video file's packets, and keeps account of the bytes and seconds that could not be read."""

import io
import os
from collections import deque
from collections.abc import Iterator
from functools import cached_property
from statistics import mean, median
from typing import Any

import av

RAW_STREAMS = ("gif", "h264", "hevc", "m4v", "mpegvideo", "mjpeg", "jpeg_pipe")
# Formats in which a frame's time only follows from the frames before it. A hole leaves no gap there.
WITHOUT_CLOCK = ("avi", *RAW_STREAMS)
# Formats that begin with footage, so zeros before their first packet are a hole.
WITHOUT_HEADER = ("mpeg", "mpegts", *RAW_STREAMS)
# Formats whose packets may lie far apart, with padding, empty chunks or buffered sound between them.
PADDED = ("avi", "mpeg", "mpegts")
PADDING = b"\x00\xff\x47\x1f\x10"  # zeros, and the bytes of a transport stream's null packet
ZEROS = bytes(1024)  # what a lost sector or a patchy copy leaves in a file
# The last 8 bytes of the GUID that marks the File Properties header in an ASF (wmv) file.
ASF_FILE_PROPERTIES = bytes.fromhex("8ee400c00c205365")


class Packets:
    """Iterates over the packets of one track, each with its timestamp.

    A frame that was lost in a hole, and that no clock would miss, appears as a packet of None.
    """

    def __init__(self, file: io.FileIO, container: Any, stream: Any) -> None:
        self.file, self.container, self.stream = file, container, stream
        self.format = container.format.name.split(",")[0]
        self.padding = 8192 if self.format == "asf" else 4096  # bytes that may follow a packet
        # What has been read so far, of all tracks.
        self.latest_timestamp = 0.0
        self.bytes_read = 0
        self.count = 0
        self.position = 0  # in the file, where the latest packet ends
        self.other_video_packets = 0
        self.frames_in_holes = 0  # an estimate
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

    def __iter__(self) -> Iterator[tuple[float, Any]]:
        # The position at which the next packet should begin, at the latest.
        expected: float = self.padding
        lost = 0  # frames, since this track's latest packet
        for packet in self.all_packets():
            # In an mp4, a corrupt packet marks a truncated file. Stop here, since decoding that packet
            # would make the decoder discard the frames that it still holds.
            if packet.is_corrupt and self.format == "mov":
                return
            timestamp = float(max(packet.dts or 0, packet.pts or 0) * packet.time_base)
            # A duration counts from dts. With B-frames, a pause's may belong to a frame after it.
            packet_end = float(((packet.dts or 0) + (packet.duration or 0)) * packet.time_base)
            self.latest_timestamp = max(self.latest_timestamp, timestamp, packet_end)
            if expected < (packet.pos or 0) and self.follows_a_hole(packet, timestamp):
                if self.format in WITHOUT_CLOCK or not self.count:
                    lost += self.frames_in(packet.pos - self.position)
                else:
                    self.damaged_at.append(timestamp)
            self.bytes_read += packet.size
            self.count += 1
            self.position = max(self.position, (packet.pos or self.position) + packet.size)
            if packet.pos:  # the container's own headers make a packet up to 10% larger in the file
                expected = max(expected, packet.pos + 1.1 * packet.size + self.padding)
            if packet.stream is self.stream:
                self.frames_in_holes += lost
                yield from [(timestamp, None)] * lost
                yield timestamp, packet
                lost = self.lost_inside(packet) if self.format in RAW_STREAMS else 0
            elif packet.stream.type == "video":
                self.other_video_packets += 1

    def follows_a_hole(self, packet: Any, timestamp: float) -> bool:
        """Whether the many bytes that FFmpeg skipped to reach this packet are damage."""
        are_zeros = self.bytes_at((self.position + packet.pos) // 2, len(ZEROS)) == ZEROS
        if not self.count:  # a header may reserve room with zeros, but its footage then starts at 0
            return are_zeros and (self.format in WITHOUT_HEADER or timestamp > 1)
        return are_zeros or packet.is_corrupt or self.format not in PADDED

    def lost_inside(self, packet: Any) -> int:
        """The frames lost in a raw stream's hole, which becomes part of the packet in which it begins."""
        content = bytes(packet)
        lost = self.frames_in(content.count(ZEROS) * len(ZEROS))
        if lost and ZEROS in content.rstrip(b"\0"):
            self.position -= packet.size  # so that it counts as unread, if no packet follows
        return lost

    @cached_property
    def frame_size(self) -> float:
        """The bytes of a usual frame. This takes a second pass, which only a file with zeros needs."""
        with open(self.file.name, "rb") as file, av.open(file, "r", self.format) as again:
            track = again.demux(again.streams[self.stream.index])
            sizes = [(packet.size, ZEROS in bytes(packet)) for packet in track if packet.size]
        # At a constant rate, most frames are padded with zeros. The median includes that padding.
        without_zeros = [size for size, has_zeros in sizes if not has_zeros] or [1]
        return max(mean(without_zeros), median([size for size, _ in sizes]))

    def frames_in(self, size: int) -> int:
        """How many whole frames would fill this many bytes. Zeros that only pad one frame make none."""
        return int(size / self.frame_size) if size else 0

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
        index_size = self.padding + 16 * (self.count + self.declared_frames)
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
                index = self.stream.index_entries  # which, unlike the header, lists real frames
                last_indexed = index[-1].timestamp if index else 0
                return float(last_indexed * self.stream.time_base) - seconds_read
        # FFmpeg gives no duration for a truncated ASF file, but the file's header has the full size.
        if self.format == "asf" and not self.container.duration:
            properties = self.bytes_at(0, 4096).partition(ASF_FILE_PROPERTIES)[2]
            full_size = int.from_bytes(properties[24:32], "little")
            return seconds_read * (full_size / size - 1)  # assumes a constant bit rate
        return self.declared_length() - seconds_read
