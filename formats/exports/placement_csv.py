"""A manifest's placement as CSV, a row for every expert."""

from strata_compile.formats.manifest import Manifest, Place


def dump_placement_csv(manifest: Manifest) -> bytes:
    rows = ["layer,expert,owner,offset,bytes", *map(_row, manifest.places()), ""]
    return "\n".join(rows).encode()


def _row(place: Place) -> str:
    owner, offset = ("host", "") if place.gpu is None else (f"gpu{place.gpu}", place.offset)
    return f"{place.layer.index},{place.expert},{owner},{offset},{place.layer.blob_bytes}"
