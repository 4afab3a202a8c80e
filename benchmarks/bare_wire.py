"""The chunks of the bare summing server: their two encodings, and the sockets that seal them."""

import socket
from itertools import count

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from torch import Tensor

_TAG_BYTES, _NONCE_BYTES = 16, 12
_BLOCK = 256
"""Values that share a scale."""
_BLOCKS_IN_CACHE = 512


class Sealed:
    """One direction of a connection, for chunks of one size. The key must be its own."""

    def __init__(self, connection: socket.socket, key: bytes, chunk_bytes: int) -> None:
        self._connection, self._cipher = connection, AESGCM(key)
        self._nonces = (number.to_bytes(_NONCE_BYTES) for number in count())
        self._sealed = memoryview(bytearray(chunk_bytes + _TAG_BYTES))

    def send(self, chunk: Tensor) -> None:
        self._cipher.encrypt_into(next(self._nonces), chunk.numpy(), None, self._sealed)
        self._connection.sendall(self._sealed)

    def receive(self, chunk: Tensor) -> None:
        missing = self._sealed
        while missing:
            if not (size := self._connection.recv_into(missing, 0, socket.MSG_WAITALL)):
                raise ConnectionError("the other side has gone")
            missing = missing[size:]
        self._cipher.decrypt_into(next(self._nonces), self._sealed, None, chunk.numpy())


class Float32:
    values = 1 << 18
    chunk_bytes = 4 * values

    def __init__(self, chunks: int) -> None:
        self.chunks = chunks

    def encode(self, index: int, values: Tensor, chunk: Tensor) -> None:
        chunk.view(torch.float32).copy_(values)

    def decode(self, chunk: Tensor, values: Tensor) -> None:
        values.copy_(chunk.view(torch.float32))

    def add(self, index: int, pushes: list[Tensor], chunk: Tensor) -> None:
        total, first, second, *others = (each.numpy().view(np.float32) for each in (chunk, *pushes))
        np.add(first, second, out=total)
        for other in others:
            total += other


class Int8:
    """What a chunk rounds away is added to the same chunk of the next step."""

    values = 1 << 20
    chunk_bytes = values + 4 * values // _BLOCK

    def __init__(self, chunks: int) -> None:
        self.chunks = chunks
        self._errors = torch.zeros(chunks, self.values // _BLOCK, _BLOCK)
        self._scratch = torch.empty(_BLOCKS_IN_CACHE, _BLOCK)

    def encode(self, index: int, values: Tensor, chunk: Tensor) -> None:
        errors = self._errors[index].add_(values.view(-1, _BLOCK))
        for owed, piece in zip(errors.split(_BLOCKS_IN_CACHE), self._pieces(chunk), strict=True):
            self._round(owed, *piece)

    def decode(self, chunk: Tensor, values: Tensor) -> None:
        rows = values.view(-1, _BLOCK).split(_BLOCKS_IN_CACHE)
        for decoded, (levels, scales) in zip(rows, self._pieces(chunk), strict=True):
            decoded.copy_(levels).mul_(scales)

    def add(self, index: int, pushes: list[Tensor], chunk: Tensor) -> None:
        errors = self._errors[index].split(_BLOCKS_IN_CACHE)
        for owed, piece, *terms in zip(errors, *map(self._pieces, (chunk, *pushes)), strict=True):
            for levels, scales in terms:
                owed.addcmul_(self._scratch.copy_(levels), scales)
            self._round(owed, *piece)

    def _pieces(self, chunk: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Levels and their scales, as many at a time as stay in the cache."""
        levels = chunk[: self.values].view(torch.int8).view(-1, _BLOCK)
        scales = chunk[self.values :].view(torch.float32).view(-1, 1)
        return list(zip(*(each.split(_BLOCKS_IN_CACHE) for each in (levels, scales)), strict=True))

    def _round(self, owed: Tensor, levels: Tensor, scales: Tensor) -> None:
        torch.amax(torch.abs(owed, out=self._scratch), 1, keepdim=True, out=scales)
        scales.div_(127).clamp_(min=torch.finfo().tiny)
        rounded = torch.div(owed, scales, out=self._scratch).round_()
        levels.copy_(rounded)
        owed.addcmul_(rounded, scales, value=-1)


Codec = Float32 | Int8
