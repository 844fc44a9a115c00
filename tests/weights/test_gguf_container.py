"""The GGUF container, with the gguf package's writer and reader as the oracle."""

import random
import struct

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGUFEndian, GGUFReader, GGUFValueType, GGUFWriter

from headrace.core.errors import LoadError
from headrace.ops.gguf_matrix import SUPPORTED_TYPES, GgufType
from headrace.weights.gguf import header
from headrace.weights.gguf.container import GgufFile
from tests.weights.gguf_files import finish


def random_value(rng, value_type):
    if value_type is GGUFValueType.STRING:
        return "".join(rng.choices("a Ġ\n\0é語🙂", k=rng.choice([0, 1, 5, 300])))
    if value_type is GGUFValueType.BOOL:
        return rng.random() < 0.5
    dtype = np.dtype(value_type.name.lower())
    if dtype.kind == "f":
        return float(dtype.type(rng.gauss(0, 1e6)))
    return rng.choice([np.iinfo(dtype).min, np.iinfo(dtype).max, rng.randrange(100)])


def write_random(path, seed, num_tensors=6, **writer_options):
    rng = random.Random(seed)
    writer = GGUFWriter(path, "any", **writer_options)
    if not writer_options:
        writer.add_custom_alignment(rng.choice([1, 8, 32, 256]))
    for value_type in GGUFValueType:
        if value_type is not GGUFValueType.ARRAY:
            writer.add_key_value(f"one.{value_type.name}", random_value(rng, value_type), value_type)
            values = [random_value(rng, value_type) for _ in range(rng.randint(1, 6))]
            writer.add_key_value(f"many.{value_type.name}", values, GGUFValueType.ARRAY, value_type)
    for index in range(num_tensors):
        tensor_type = rng.choice(SUPPORTED_TYPES)
        shape = [*rng.choices([1, 2, 3], k=rng.randrange(4)), rng.randint(1, 3) * GGML_QUANT_SIZES[tensor_type][1]]
        data = np.random.default_rng([seed, index]).integers(0, 256, shape, np.uint8)
        writer.add_tensor(f"tensor.{index}", data, raw_dtype=tensor_type)
    return finish(writer)


def contents(file):
    """Returns each tensor's type, shape and bytes."""
    tensors = {}
    for name, tensor in file.tensors.items():
        data = np.empty((tensor.rows, tensor.row_bytes), np.uint8)
        tensor.read_bytes(np.arange(tensor.rows), data)
        tensors[name] = tensor.type, tensor.shape, data.tobytes()
    return tensors


def expected_contents(paths):
    tensors = (tensor for path in paths for tensor in GGUFReader(path).tensors)
    return {each.name: (each.tensor_type, tuple(each.shape[::-1].tolist()), each.data.tobytes()) for each in tensors}


@pytest.mark.parametrize("seed", range(12))
def test_a_file_reads_as_the_package_reads_it(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(header, "READ_BYTES", [1, 7, 1 << 18][seed % 3])  # A value may span several reads.
    (path,) = write_random(tmp_path / "model.gguf", seed)
    if seed % 2:
        path.write_bytes(b"GGUF\2" + path.read_bytes()[5:])
    file = GgufFile.open(path)
    fields = GGUFReader(path).fields
    assert file.metadata == {key: field.contents() for key, field in fields.items() if not key.startswith("GGUF.")}
    assert file.metadata["one.BOOL"] is fields["one.BOOL"].contents()
    assert contents(file) == expected_contents([path])


def test_a_damaged_header_is_refused_or_gives_tensors_that_lie_within_the_file(tmp_path):
    (path,) = write_random(tmp_path / "model.gguf", seed=0)
    original = path.read_bytes()
    header_size = GGUFReader(path).data_offset
    rng = random.Random(0)
    num_refused = 0
    for _ in range(1000):
        damaged = bytearray(original)
        for _ in range(rng.randint(1, 3)):
            noise = rng.choice([rng.randbytes(1), rng.randbytes(8), b"\xff" * 8, bytes(8), b"\x09\0\0\0"])
            start = rng.randrange(header_size)
            damaged[start : start + len(noise)] = noise
        try:
            parsed = header.HeaderParser(path, iter([bytes(damaged)]), len(damaged)).parse()
        except LoadError:
            num_refused += 1
            continue
        assert all(0 < tensor.size <= len(damaged) - tensor.offset for tensor in parsed.tensors.values())
    assert 300 < num_refused < 1000


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    (path,) = write_random(tmp_path / "model.gguf", seed=1)
    original = path.read_bytes()
    end = max(tensor.offset + tensor.size for tensor in GgufFile.open(path).tensors.values())
    for size in [*range(1, 40), *range(40, end, 53), end - 1]:
        path.write_bytes(original[:size])
        with pytest.raises(LoadError, match=f"is cut short.* {size:,} bytes"):
            GgufFile.open(path)


def string(text):
    return struct.pack("<Q", len(text)) + text.encode()


def key(name, layout, *values):
    return string(name) + struct.pack(f"<{layout}", *values)


def tensor(name="w", shape=(32,), tensor_type=GgufType.F32, offset=0):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, tensor_type, offset)


def raw(keys=(), tensors=(), version=3, counts=None):
    counts = counts or (len(tensors), len(keys))
    return b"GGUF" + struct.pack("<IQQ", version, *counts) + b"".join([*keys, *tensors]) + bytes(1024)


REFUSALS = {
    "is empty": b"",
    "is not a GGUF file: it begins with b'<!DOCTYPE": b"<!DOCTYPE html><html><body>404</body></html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "has version 1 of": raw(version=1),
    "has version 4 of": raw(version=4),
    "claims 1,152,921,504,606,846,976 tensors": raw(counts=(1 << 60, 0)),
    "claims 1,099,511,627,776 keys": raw(counts=(0, 1 << 40)),
    "values for the key 'a', and the limit": raw([key("a", "IIQ", 9, 8, 1 << 50)]),
    "bytes for one name": raw([struct.pack("<Q", 1 << 33)]),
    "longer than the limit": raw([key("a", "IQ", 8, 1 << 62)]),
    "'a' has nested arrays": raw([key("a", "IIQ", 9, 9, 1)]),
    "unknown value type 13": raw([key("a", "I", 13)]),
    "the key 'a' twice": raw([key("a", "IB", 0, 1)] * 2),
    "alignment is not a power of two": raw([key("general.alignment", "II", 4, 0)]),
    "a LoRA adapter": raw([key("general.type", "I", 8) + string("adapter")]),
    "an importance matrix": raw([key("general.type", "I", 8) + string("imatrix")], [tensor(tensor_type=26)]),
    "has 5 dimensions": raw(tensors=[tensor(shape=(1,) * 5)]),
    r"impossible shape \[0, 32\]": raw(tensors=[tensor(shape=(32, 0))]),
    r"impossible shape \[4611686018427387904, 4": raw(tensors=[tensor(shape=(1 << 62, 1 << 62))]),
    "'w' in TQ1_0, which Headrace cannot run; it runs F32, ": raw(tensors=[tensor(tensor_type=GgufType.TQ1_0)]),
    "'w' in Q4_0_4_4": raw(tensors=[tensor(tensor_type=31)]),
    "'w' in F8_E4M3": raw(tensors=[tensor(tensor_type=43)]),
    "'w' in the unknown type 144": raw(tensors=[tensor(tensor_type=144)]),
    "not whole Q4_K blocks of 256": raw(tensors=[tensor(shape=(128, 2), tensor_type=GgufType.Q4_K)]),
    "the tensor 'w' twice": raw(tensors=[tensor(), tensor(offset=128)]),
    "'w' and 'v' overlap": raw(tensors=[tensor(), tensor("v", offset=96)]),
    "not aligned to 32 bytes": raw(tensors=[tensor(offset=4)]),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_names_its_cause(tmp_path, cause):
    path = tmp_path / "model.gguf"
    path.write_bytes(REFUSALS[cause])
    with pytest.raises(LoadError, match=f"model.gguf .*{cause}"):
        GgufFile.open(path)


def test_a_big_endian_file_is_refused(tmp_path):
    (path,) = write_random(tmp_path / "model.gguf", seed=0, endianess=GGUFEndian.BIG)
    with pytest.raises(LoadError, match="big-endian"):
        GgufFile.open(path)


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_split_or_a_link_to_it_opens_the_whole_set(tmp_path, small_first_shard):
    paths = write_random(tmp_path / "set" / "m.gguf", seed=2, split_max_tensors=2, small_first_shard=small_first_shard)
    assert len(paths) == 3 + small_first_shard
    (tmp_path / "link").symlink_to(paths[0])
    for path in [*paths, tmp_path / "link"]:
        file = GgufFile.open(path)
        assert file.paths == tuple(paths)
        assert file.metadata["general.architecture"] == "any"
        assert contents(file) == expected_contents(paths)


def test_a_set_with_a_missing_or_wrong_split_is_refused(tmp_path):
    first, second, third = write_random(tmp_path / "m.gguf", seed=2, split_max_tensors=2)
    _, of_another_model, _ = write_random(tmp_path / "other.gguf", seed=2, num_tensors=5, split_max_tensors=2)
    replacements = {
        "00002-of-00003.gguf does not belong.*split.no is 2, and not 1": third.read_bytes(),
        "00002-of-00003.gguf does not belong.*split.tensors.count is 5, and not 6": of_another_model.read_bytes(),
        "00002-of-00003.gguf is cut short": second.read_bytes()[:-32],
        "tensor.0 is in both": second.read_bytes().replace(b"tensor.2", b"tensor.0"),
    }
    for cause, content in replacements.items():
        second.write_bytes(content)
        with pytest.raises(LoadError, match=cause):
            GgufFile.open(first)
    second.unlink()
    with pytest.raises(LoadError, match=r"m-00002-of-00003.gguf is missing"):
        GgufFile.open(first)
    with pytest.raises(LoadError, match="one of 3 splits, but its name does not lead to the others"):
        GgufFile.open(first.rename(tmp_path / "renamed.gguf"))
