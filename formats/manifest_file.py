"""manifest.json: the same bytes for the same manifest, and a layer to a line so that diffs read well."""

import json
from contextlib import suppress
from dataclasses import asdict, fields, replace
from pathlib import Path

from pydantic_core import from_json

from strata_compile.formats.disk.files import read_file
from strata_compile.formats.disk.folders import standing
from strata_compile.formats.disk.text_file import encoding_of
from strata_compile.formats.errors import InputError
from strata_compile.formats.graph.checks import check_graph
from strata_compile.formats.graph.operators import ModelGraph, Operator
from strata_compile.formats.kernels.form import Form
from strata_compile.formats.limits import (
    MOST_GRAPH_RECORDS,
    MOST_GRAPH_VALUES,
    MOST_MANIFEST_BYTES,
    MOST_MANIFEST_RECORDS,
    MOST_MANIFEST_VALUES,
    MOST_PAIRS,
)
from strata_compile.formats.manifest import Card, Manifest
from strata_compile.formats.model import Model
from strata_compile.formats.plans.id_ranges import format_ranges

MANIFEST_NAME = "manifest.json"
INDEX_NAME = "artifact.json"  # beside a manifest that is part of an artifact
MANIFEST_FORMAT = "strata-compile manifest"
_VERSION = 2  # version 1 is the same without a graph
_MAKE_ONE = "Make one with `strata-compile plan`."


class _Line(str):
    """JSON that stays on one line."""


def dump_manifest(manifest: Manifest) -> bytes:
    document = {
        "format": MANIFEST_FORMAT,
        "version": _VERSION,
        "model": _model_document(manifest.model),
        "machine": asdict(manifest.machine),
        "settings": asdict(manifest.settings),
        "prediction": asdict(manifest.prediction),
        "cards": [_card_document(card) for card in manifest.cards],
        "heat": manifest.heat,
    }
    if manifest.part is not None:
        document["part"] = asdict(manifest.part)
    if manifest.model.graph is not None:
        document["graph"] = _graph_document(manifest.model.graph)
    _check_text(document)
    return f"{_lay_out(document)}\n".encode()


def read_manifest(path: Path) -> Manifest:
    """From a manifest file, or from a folder that holds one, such as an artifact."""
    path = standing(path)
    refuse_folder_of_artifacts(path)
    file = path / MANIFEST_NAME if path.is_dir() else path
    try:
        data = read_file(file, "manifest", MOST_MANIFEST_BYTES)
    except InputError as error:
        if isinstance(error.__cause__, FileNotFoundError):
            raise InputError(f"{error}\n{_MAKE_ONE}") from error
        raise
    return parse_manifest(data, file)


def manifests_below(folder: Path) -> list[Path]:
    """Those of its subfolders, unless it has one of its own."""
    return [] if (folder / MANIFEST_NAME).exists() else sorted(folder.glob(f"*/{MANIFEST_NAME}"))


def refuse_folder_of_artifacts(path: Path) -> None:
    with suppress(OSError):  # reading it will tell
        if files := manifests_below(path):
            raise InputError(
                f"{path} is a folder of artifacts, such as {files[0].parent}.\n"
                "Name one of them. Only `generate`, under torchrun, runs a whole cluster."
            )


def parse_manifest(data: bytes, origin: Path) -> Manifest:
    """A manifest whose offsets and ids can be used as addresses without further checks."""
    # Imported late, so that a command which only writes a manifest does not pay for building the schema.
    from strata_compile.formats.plans.manifest_schema import validate_manifest

    body = _open_envelope(data, origin)
    try:
        manifest = validate_manifest(body)
    except InputError as error:
        raise InputError(
            f"{origin}: the manifest is not valid: {error}.\nMake it again with `strata-compile plan`."
        ) from error
    if manifest.model.graph is not None:
        check_graph(manifest.model.graph, str(origin), manifest.model)
    return manifest


def _open_envelope(data: bytes, origin: Path) -> dict[str, object]:
    """The document without its format and version, which decide whether the rest can be read."""
    try:
        text = data.decode(encoding_of(data))
        _check_size(text, origin)
        document = from_json(text)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{origin} is not a manifest: it is not JSON ({error}).\n{_MAKE_ONE}") from error
    if not isinstance(document, dict) or document.pop("format", None) != MANIFEST_FORMAT:
        raise InputError(f'{origin} is not a manifest: its "format" is not "{MANIFEST_FORMAT}".\n{_MAKE_ONE}')
    version = document.pop("version", None)
    if type(version) is not int or not 1 <= version <= _VERSION:
        raise InputError(
            f"{origin}: the manifest has version {version!r:.40}, and this strata-compile reads versions "
            f"1 to {_VERSION}.\nUpgrade strata-compile, or plan again."
        )
    return document


def _check_size(text: str, origin: Path) -> None:
    """Parsed, a short value takes some twenty times its bytes. A pair may have both a heat and an id."""
    for count, most, what in (
        (text.count("{") + text.count("["), MOST_MANIFEST_RECORDS + MOST_GRAPH_RECORDS, "objects and lists"),
        (text.count(","), 2 * MOST_PAIRS + MOST_MANIFEST_VALUES + MOST_GRAPH_VALUES, "items"),
    ):
        if count > most:
            raise InputError(f"{origin} has more than {most:,} {what}, the limit for a manifest.")


def _check_text(document: object) -> None:
    """A path or an argument may have any bytes, but a reader of JSON takes only Unicode."""
    try:
        json.dumps(document, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        before, after = error.object[: error.start], error.object[error.start :]
        name = before.rpartition('"')[2] + after.partition('"')[0]
        raise InputError(f"{name!r} is not UTF-8, so a manifest cannot hold it. Rename it.") from error


def _model_document(model: Model) -> dict[str, object]:
    """A form gives only what sets it apart from SwiGLU."""
    document, usual = asdict(replace(model, graph=None)), asdict(Form())
    del document["graph"]  # being long, it comes last in the file
    for layer in document["layers"]:
        layer["form"] = {key: value for key, value in layer["form"].items() if value != usual[key]}
    return document


def _graph_document(graph: ModelGraph) -> dict[str, object]:
    return {
        "widths": _Line(json.dumps(graph.widths)),
        "rotations": [_Line(json.dumps(asdict(rotation))) for rotation in graph.rotations],
        "operators": [_Line(json.dumps(_operator_document(each), default=vars)) for each in graph.operators],
    }


def _operator_document(operator: Operator) -> dict[str, object]:
    """Its kind, and the fields that are not at their defaults."""
    usual = {field.name: field.default for field in fields(operator)}
    return {"kind": operator.kind} | {
        key: value for key, value in vars(operator).items() if value != usual[key]
    }


def _card_document(card: Card) -> dict[str, object]:
    layers = [
        {
            "layer": held.layer,
            "offset": held.offset,
            "residents": format_ranges(held.residents),
            "on_host": format_ranges(held.on_host),
        }
        for held in card.layers
    ]
    return asdict(replace(card, layers=())) | {"layers": layers}


def _lay_out(value: object, indent: str = "") -> str:
    """Indented JSON, except that a list's flat records and lists take one line each."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        lines = [f"{inner}{json.dumps(key)}: {_lay_out(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list | tuple) and value:
        lines = [inner + (json.dumps(item) if _is_flat(item) else _lay_out(item, inner)) for item in value]
        return "[\n" + ",\n".join(lines) + f"\n{indent}]"
    return value if isinstance(value, _Line) else json.dumps(value)


def _is_flat(value: object) -> bool:
    items = [item for key, item in value.items() if key != "form"] if isinstance(value, dict) else value
    return isinstance(items, list | tuple) and not any(isinstance(v, dict | list | tuple) for v in items)
