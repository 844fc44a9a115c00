"""XXH3-128 with a state that can be saved, which the xxhash library does not offer.

A checkpoint's fingerprint is one hash of all its shards. A download that resumes has already deleted the first of them,
so it must continue from a saved state. The constants and steps are those of the xxHash specification, for seed 0.
"""

import numpy as np
import xxhash
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

SECRET = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671fcb79e64eccc0e578825ad07dccff7221"
    "b8084674f743248ee03590e6813a264c3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364eac5ac8334d3ebc3c581a0fffa1363eb"
    "170ddd51b7f0da49d316552629d4689e2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)
PRIME32_1 = 0x9E3779B1
PRIME64_1 = 0x9E3779B185EBCA87
PRIME64_2 = 0xC2B2AE3D27D4EB4F
AVALANCHE_PRIME = 0x165667919E3779F9
INITIAL_ACCUMULATORS = (
    *(0xC2B2AE3D, PRIME64_1, PRIME64_2, 0x165667B19E3779F9),
    *(0x85EBCA77C2B2AE63, 0x85EBCA77, 0x27D4EB2F165667C5, PRIME32_1),
)
MASK64 = (1 << 64) - 1
LANES = 8
STRIPE_BYTES = 64
BLOCK_STRIPES = 16
BLOCK_BYTES = STRIPE_BYTES * BLOCK_STRIPES


def _secret_words(offset: int) -> NDArray[np.uint64]:
    return np.frombuffer(SECRET, "<u8", count=LANES, offset=offset)


def _join(lanes: list[int]) -> int:
    """Puts eight values into one integer, 128 bits apart, so that one of Python's operations acts on all of them."""
    return sum(value << (128 * lane) for lane, value in enumerate(lanes))


STRIPE_KEYS = np.stack([_secret_words(8 * stripe) for stripe in range(BLOCK_STRIPES)])
LAST_STRIPE_KEY = _secret_words(121)
SCRAMBLE_KEY = _join(_secret_words(128).tolist())
LANE_MASK = _join([MASK64] * LANES)


class ResumableXxh3(BaseModel):
    """The fields are the whole state of the hash."""

    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")

    accumulators: int = _join(list(INITIAL_ACCUMULATORS))
    length: int = 0
    tail: bytes = b""  # The last block, even if it is full, because the input's last block is treated differently.
    stripe_before_tail: bytes = b""

    def update(self, data: bytes) -> None:
        self.length += len(data)
        data = self.tail + data
        end = (len(data) - 1) // BLOCK_BYTES * BLOCK_BYTES
        if end <= 0:
            self.tail = data
            return
        blocks = np.frombuffer(data, "<u8", count=end // 8).reshape(-1, BLOCK_STRIPES, LANES)
        spaced_sums = np.zeros((len(blocks), LANES, 2), "<u8")
        spaced_sums[..., 0] = _accumulate(blocks, STRIPE_KEYS)
        # The blocks' sums are independent, but each is scrambled into the result of the one before it.
        state = self.accumulators
        for sums in spaced_sums.reshape(-1).view("V128").tolist():
            state = (state + int.from_bytes(sums, "little")) & LANE_MASK
            state = (state ^ (state >> 47) ^ SCRAMBLE_KEY) & LANE_MASK
            state *= PRIME32_1
        self.accumulators = state & LANE_MASK
        self.tail = data[end:]
        self.stripe_before_tail = data[end - STRIPE_BYTES : end]

    def hexdigest(self) -> str:
        if self.length == len(self.tail):
            return xxhash.xxh3_128_hexdigest(self.tail)
        num_stripes = (len(self.tail) - 1) // STRIPE_BYTES
        stripes = self.tail[: num_stripes * STRIPE_BYTES] + (self.stripe_before_tail + self.tail)[-STRIPE_BYTES:]
        keys = np.vstack([STRIPE_KEYS[:num_stripes], LAST_STRIPE_KEY])
        sums = _accumulate(np.frombuffer(stripes, "<u8").reshape(1, -1, LANES), keys)[0]
        state = self.accumulators + _join(sums.tolist())
        lanes = [(state >> (128 * lane)) & MASK64 for lane in range(LANES)]
        low = _merge(lanes, self.length * PRIME64_1, secret_offset=11)
        high = _merge(lanes, ~(self.length * PRIME64_2), secret_offset=117)
        return f"{high:016x}{low:016x}"


def _accumulate(blocks: NDArray[np.uint64], keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Maps [blocks, stripes, lanes] to what each block adds to the accumulators, [blocks, lanes]."""
    halves = (blocks ^ keys).astype("<u8", copy=False).view("<u4").reshape(*blocks.shape, 2)
    products = np.multiply(halves[..., 0], halves[..., 1], dtype=np.uint64)
    neighbors = np.arange(LANES) ^ 1
    # einsum sums over a middle axis several times faster than `sum` does.
    return np.asarray(np.einsum("bsl->bl", products) + np.einsum("bsl->bl", blocks)[:, neighbors])


def _merge(lanes: list[int], start: int, secret_offset: int) -> int:
    keyed = [value ^ key for value, key in zip(lanes, _secret_words(secret_offset).tolist(), strict=True)]
    result = start
    for lane in range(0, LANES, 2):
        product = keyed[lane] * keyed[lane + 1]
        result += (product & MASK64) ^ (product >> 64)
    result &= MASK64
    result = ((result ^ (result >> 37)) * AVALANCHE_PRIME) & MASK64
    return result ^ (result >> 32)
