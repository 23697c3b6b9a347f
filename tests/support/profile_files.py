"""Profiles and traces as other engines write them."""

import io
import struct
import zipfile

import gguf
import numpy as np

from strata_compile.formats.profiles.profile import profile_of
from strata_compile.formats.profiles.profile_file import parse_contents


def parse_profile(data, origin, experts=None):
    """`read_profile` without the file."""
    return profile_of(parse_contents(data, origin, experts), origin)


def dump(*records):
    return b"".join(
        struct.pack(f"<2i{len(ids)}i{len(ids)}f", layer, len(ids), *ids, *[0.5] * len(ids))
        for layer, ids in records
    )


def npy(array, dtype="u1"):
    file = io.BytesIO()
    np.save(file, np.array(array, dtype))
    return file.getvalue()


def mct(*records):
    group = struct.pack("<5I2d3QI2Q", 0, 4, 2, 1, 2, 0.5, 0.5, 1, 2, 3, 2, 500, 500)
    body = [struct.pack(f"<{3 + ids.size}i", layer, 2, ids.size, *ids.flat) for layer, ids in records]
    return b"".join([b"MCT1", struct.pack("<3I", 3, 2, 1), group, *body])


def pt(pickled, storage=b"", compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo("saved/data.pkl"), pickled, compression)
        archive.writestr(zipfile.ZipInfo("saved/data/0"), storage, compression)
    return file.getvalue()


def imatrix(path, tensors):
    writer = gguf.GGUFWriter(path, "imatrix")
    for name, values in tensors.items():
        writer.add_tensor(name, np.array(values, np.float32).reshape(-1, 1))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


# {"logical_count": a tensor [3, 4] of i32 with strides (4, 1)}, in pickle's text protocol.
TENSOR = (
    b"(dVlogical_count\nctorch._utils\n_rebuild_tensor_v2\n"
    b"((Vstorage\nctorch\nIntStorage\nV0\nVcpu\nI12\ntQI0\n(I3\nI4\nt(I4\nI1\nttRs."
)
