"""Helpers that write packed copies of both versions, and damage them."""

import json
import shutil

from headrace.comm.mesh import Mesh
from headrace.core.options import Options
from headrace.service.loading import Loader
from headrace.weights.folder import SMALL_FILES
from headrace.weights.manifest import BLOBS_FILE, MANIFEST_FILE
from headrace.weights.shards import fingerprint
from headrace.weights.stores import CountingStore, RankStore


def store(source, out, **options):
    return Loader(source, Options(**options)).store_packed(out)


def read_manifest(copy):
    return json.loads((copy / MANIFEST_FILE).read_text())


def flip(path, offset, bits=1):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ bits]))


class _WriterV1(CountingStore):
    def __init__(self, packing_store):
        super().__init__(packing_store)
        self.data = bytearray()
        self.blobs = {}
        self.float32 = []

    def blob(self, key, size, fill):
        self.data += bytes(-len(self.data) % 64)
        self.blobs[key] = [len(self.data), size]
        self.data += self._store.blob(key, size, fill).numpy().tobytes()

    def fits_bfloat16(self, key, names):
        fits = super().fits_bfloat16(key, names)
        if not fits:
            self.float32.append(key)
        return fits


def store_version_1(source, out, **flags):
    """Writes what the first release's `headrace quantize` wrote. A test holds it to that release's bytes."""
    options = Options(**flags)
    loader = Loader(source, options)
    writer = _WriterV1(loader.weight_store())
    for rank in range(options.tensor_parallel_size):
        loader.build(RankStore(writer, rank), Mesh(options, rank))
    out = out or loader.folder.asset("packed", f"{options.quantization} {options.dtype}")
    out.mkdir(parents=True)
    manifest = options.model_dump(include={"quantization", "dtype", "tensor_parallel_size"})
    manifest |= dict(format="headrace-packed", version=1, source=fingerprint(loader.folder.shards()))
    manifest |= dict(size=len(writer.data), blobs=writer.blobs, float32=writer.float32)
    (out / MANIFEST_FILE).write_text(json.dumps(manifest))
    (out / BLOBS_FILE).write_bytes(writer.data)
    for name in SMALL_FILES:
        if (source / name).exists():
            shutil.copyfile(source / name, out / name)
    return out
