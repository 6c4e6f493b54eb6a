"""The keys of the prefix cache: a chain of SHA-256 over the model, the adapter, the salt, the images and the tokens."""

import hashlib
import struct
from collections.abc import Sequence

from batonserve.messages import Adapter, Image

KEY_BYTES = 32
_SNAPSHOT_SUFFIX = b"state"


def root_key(model_fingerprint: str) -> bytes:
    return hashlib.sha256(b"model\0" + model_fingerprint.encode()).digest()


def salted_key(root: bytes, salt: str | None, adapter: Adapter | None = None) -> bytes:
    if adapter:
        root = hashlib.sha256(root + b"adapter\0" + adapter.digest.encode()).digest()
    return root if salt is None else hashlib.sha256(root + b"salt\0" + salt.encode()).digest()


def group_key(key: bytes, group: int) -> bytes:
    """Under which a cache group keeps its block for these tokens. The first group's is the one that ingresses know."""
    return key + bytes([group]) if group else key


def snapshot_key(key: bytes) -> bytes:
    """Of the recurrent state after this block's tokens."""
    return key + _SNAPSHOT_SUFFIX


def is_snapshot_key(key: bytes) -> bool:
    return key[KEY_BYTES:] == _SNAPSHOT_SUFFIX


def extend_keys(
    keys: list[bytes], root: bytes, tokens: Sequence[int], length: int, block_size: int, images: Sequence[Image] = ()
) -> None:
    """Add the keys of the full blocks among the first `length` tokens. Each names its tokens and all before them."""
    start = len(keys) * block_size
    if start + block_size > length:
        return
    fresh = tokens[start : length - length % block_size]
    packed = struct.pack(f"<{len(fresh)}i", *fresh)
    entering = _images_by_block(images, block_size)
    key = keys[-1] if keys else root
    for at in range(0, len(packed), 4 * block_size):
        block = packed[at : at + 4 * block_size]
        key = hashlib.sha256(key + b"tokens\0" + block + entering.get(len(keys), b"")).digest()
        keys.append(key)


def _images_by_block(images: Sequence[Image], block_size: int) -> dict[int, bytes]:
    """An image enters at the token before it, which in some models already uses the images' experts."""
    entering: dict[int, bytes] = {}
    for image in images:
        index = max(image.start - 1, 0) // block_size
        named = b"image\0" + struct.pack("<2i", image.start, image.stop) + image.digest
        entering[index] = entering.get(index, b"") + named
    return entering
