"""Lossy pulls, which send the change since the last one instead of the weights.

A step changes a weight by far less than its size, so the change survives rounding where the
weight would not. What the rounding misses is still there at the next pull.
"""

import threading
from collections.abc import Iterator

from rainband.tensors import wire
from rainband.tensors.chunks import Bucket, buckets, encode_flat
from rainband.tensors.codecs import Codec
from rainband.tensors.flat import Flat, bytes_of


class Mirror:
    """The weights as the workers that pull through it hold them."""

    def __init__(self, weights: Flat, version: int, codec: Codec, part: str) -> None:
        self._weights, self._part = weights, part
        self._held = weights.clone()
        self._buckets = buckets(weights.span, codec)
        self._version = version
        self._previous: int | None = None
        self._chunks: list[wire.Chunked] | None = None
        """From the previous version to this one, as far as they have been needed."""
        self._lock = threading.Lock()

    def chunks(self, have: int | None, version: int) -> Iterator[wire.Chunked]:
        """Takes a worker to `version`, which is the weights' own until `finish` is called."""
        if version != self._version:
            self._version, self._previous, self._chunks = version, self._version, []
        if have is not None and have == self._previous:
            return map(self._chunk, range(len(self._buckets)))
        self.finish()
        return encode_flat(self._part, self._held)

    def finish(self) -> None:
        """To be called before the weights change."""
        if self._chunks is not None and self._buckets:
            self._chunk(len(self._buckets) - 1)

    def _chunk(self, index: int) -> wire.Chunked:
        with self._lock:
            assert self._chunks is not None
            while len(self._chunks) <= index:
                self._chunks.append(self._encode(self._buckets[len(self._chunks)]))
            return self._chunks[index]

    def _encode(self, bucket: Bucket) -> wire.Chunked:
        if bucket.codec is None:
            where = slice(bucket.offset, bucket.offset + bucket.size)
            data = self._held.memory[where] = memoryview(bytes(self._weights.memory[where]))
            return bucket.describe(self._part), data
        held = bucket.values(self._held.raw)
        encoded = bucket.codec.encode(bucket.values(self._weights.raw) - held)
        bucket.codec.decode(encoded, held, add=True)
        return bucket.describe(self._part, add=True), bytes_of(encoded)
