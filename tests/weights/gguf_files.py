"""Writes GGUF files for the tests of finding and opening them, with the gguf package's writer."""

from gguf import GGUFReader, GGUFValueType, GGUFWriter

from standins import TOY_GGUF

TOY_MMPROJ = TOY_GGUF.with_name("mmproj-toy-F16.gguf")


def finish(writer):
    """Writes everything out, and returns the paths of the splits."""
    writer.path.parent.mkdir(parents=True, exist_ok=True)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(writer.path)


def rewrite(source, out, changes=None, **writer_options):
    """Copies a file, with new values for some of its keys. `split_max_tensors` makes a set of splits."""
    reader = GGUFReader(source)
    values = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    values |= changes or {}
    writer = GGUFWriter(out, values.pop("general.architecture"), **writer_options)
    for key, value in values.items():
        types = reader.fields[key].types
        writer.add_key_value(key, value, types[0], types[1] if types[0] is GGUFValueType.ARRAY else None)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    return finish(writer)


def place(path, source=TOY_GGUF):
    """Copies a file to a folder that need not exist."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(source.read_bytes())
    return path
