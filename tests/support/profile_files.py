"""Profiles and traces as other engines write them."""

import base64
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


def _rows(ids):
    """[tokens × layers, 2 + top_k]: token, layer and ids."""
    return np.column_stack([np.indices(ids.shape[:2]).reshape(2, -1).T, ids.reshape(-1, ids.shape[2])])


def _csv(header, rows):
    line = ",".join(["%d"] * rows.shape[1]) + "\n"
    return (f"{header}\n" + line * len(rows) % tuple(rows.ravel().tolist())).encode()


def _wide(ids):
    header = "seq,pos,layer," + ",".join(f"e{slot}" for slot in range(ids.shape[2]))
    return _csv(header, np.pad(_rows(ids), ((0, 0), (1, 0))))


def _long(ids, columns):
    rows = np.column_stack([np.indices(ids.shape).reshape(3, -1).T, ids.ravel()])
    return _csv(",".join(np.array(["pos", "layer", "slot", "expert"])[columns]), rows[:, columns])


def _dump(ids):
    top_k = ids.shape[2]
    return (
        np.pad(np.insert(_rows(ids)[:, 1:], 1, top_k, axis=1), ((0, 0), (0, top_k))).astype("<i4").tobytes()
    )


def _mct(ids):
    _, layers, top_k = ids.shape
    header = struct.pack("<4s6I40xI", b"MCT1", layers, top_k, 1, 0, ids.max() + 1, 0, 0)
    return header + np.insert(_rows(ids)[:, 1:], [1, 1], top_k, axis=1).astype("<i4").tobytes()


# Each makes a file of ids [tokens, layers, top_k].
TRACE_WRITERS = {
    "npy": lambda ids: npy(ids, "u1" if ids.min() >= 0 else "i2"),
    "base64": lambda ids: base64.b64encode(npy(ids, "i2")),
    "dump": _dump,
    "MCT1": _mct,
    "wide CSV": _wide,
    "long CSV": lambda ids: _long(ids, [0, 1, 2, 3]),
    "long CSV without slots": lambda ids: _long(ids, [0, 1, 3]),
}
