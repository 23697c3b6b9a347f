"""What saved nvidia-smi output says: the table, CSV, XML and topology, alone or joined in one file."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from xml.etree import ElementTree

from strata_compile.formats.disk.text_file import csv_cells, csv_delimiter, loose_text
from strata_compile.formats.errors import InputError
from strata_compile.formats.limits import (
    MOST_CARDS,
    MOST_SMI_CHARACTERS,
    MOST_SMI_LINES,
    MOST_SMI_LOGS,
    MOST_SMI_TAGS,
    MOST_VALUE_CHARACTERS,
)

QUERY = (
    "nvidia-smi --format=csv "
    "--query-gpu=index,name,memory.total,memory.free,pcie.link.gen.max,pcie.link.width.current"
)

# The fields that matter, by their names in a CSV, and where the XML has them.
_XML_PATHS = {
    "name": "product_name",
    "uuid": "uuid",
    "pci.bus_id": "pci/pci_bus_id",
    "memory.total": "fb_memory_usage/total",
    "memory.reserved": "fb_memory_usage/reserved",
    "memory.used": "fb_memory_usage/used",
    "memory.free": "fb_memory_usage/free",
    "pcie.link.gen.max": "pci/pci_gpu_link_info/pcie_gen/max_link_gen",
    "pcie.link.width.current": "pci/pci_gpu_link_info/link_widths/current_link_width",
    "pcie.link.width.max": "pci/pci_gpu_link_info/link_widths/max_link_width",
    "driver_model.current": "driver_model/current_dm",
}
_COLUMNS = {re.sub(r"[._]", "", field): field for field in (*_XML_PATHS, "index", "compute_cap")}

_XML = re.compile(r"(?s)<nvidia_smi_log>.*?(?:</nvidia_smi_log>|\Z)")
_TABLE_CARD = re.compile(
    r"(?m)^\| ?(\d+) ([^|\n]+?) (On|Off|WDDM|TCC|MCDM|N/A) ?\| ?(\w+:\w+:\w+\.\w) .*"
    r"(?:\n.*?\| ?(\d+ ?MiB) ?/ ?(\d+ ?MiB))?"
)
_TOPOLOGY_ROW = re.compile(r"(?m)^GPU(\d{1,4})((?:[ \t]+(?:X|SYS|SOC|NODE|PHB|PXB|PIX|NV\d+)\b)+)")
# The other forms, the topology's legend, comments, and the commands of a pasted terminal.
_NOT_CSV = re.compile(r"[|+<#]|(GPU|NIC|mlx5_)\d+\s|\S+ += |.*nvidia-smi")
_WITHHELD = re.compile(r"(?i)|\[.*\]|n/a|not supported|unknown error|insufficient permissions")

Fields = Mapping[str, str]  # one card's, without those that the driver withheld


@dataclass(frozen=True)
class Output:
    reports: tuple[tuple[Fields, ...], ...]  # the cards that each run of nvidia-smi listed
    nvlinks: Mapping[int, tuple[int, ...]]  # by each card's index in the topology; empty without one


def parse_output(data: bytes) -> Output | None:
    """None if nothing in `data` looks like nvidia-smi's work."""
    text = _plain_text(data)
    if text.count("<nvidia_smi_log>") > MOST_SMI_LOGS:
        raise InputError(f"it joins more than {MOST_SMI_LOGS} runs of nvidia-smi, the limit. Keep one.")
    logs, rest = _XML.findall(text), _plain_lines(_XML.sub("", text))
    if sum(log.count("<") + log.count("=") for log in logs) > MOST_SMI_TAGS:
        raise InputError(f"its XML has more than {MOST_SMI_TAGS:,} tags and attributes, which is the limit.")
    tables = [tuple(_table_cards(table)) for table in rest.split("NVIDIA-SMI")]
    reports = (*filter(None, tables), *map(_xml_cards, logs), *_csv_reports(rest))
    nvlinks = {
        int(index): tuple(other for other, path in enumerate(paths.split()) if path.startswith("NV"))
        for index, paths in _TOPOLOGY_ROW.findall(rest)
    }
    looks_like = reports or nvlinks or re.search(r"(?m)^[|= ]*(NVIDIA-SMI|NVSMI LOG|GPU \d+: )", rest)
    return Output(reports, nvlinks) if looks_like else None


def _plain_text(data: bytes) -> str:
    """Without a terminal's colours, no-break spaces, and the byte order marks that joining files leaves."""
    if b"\0" in data and re.search(rb"[ -~]{16}", data):  # or the cards of one part would go unnoticed
        raise InputError("it is not text, or it joins UTF-16 with UTF-8.\nSave all of it as UTF-8.")
    return (
        re.sub(r"\x1b\[[0-9;]*m|\ufeff", "", loose_text(data)).replace("\u00a0", " ").replace("\ufffd", " ")
    )


def _plain_lines(text: str) -> str:
    """Without empty lines or runs of spaces, over which the table's pattern would take cubic time."""
    lines = [line for line in text[:MOST_SMI_CHARACTERS].splitlines() if line]
    if len(text) > MOST_SMI_CHARACTERS or len(lines) > MOST_SMI_LINES:
        raise InputError(
            f"it has more than {MOST_SMI_LINES:,} lines or {MOST_SMI_CHARACTERS:,} characters "
            "outside XML, which is the limit.\nGive a machine.toml, or the output of one run of nvidia-smi."
        )
    return "\n".join(filter(None, (re.sub(" +", " ", line).strip(" ") for line in lines)))


def _known(fields: Mapping[str, str]) -> Fields:
    for name, value in fields.items():
        if len(value) > MOST_VALUE_CHARACTERS:
            raise InputError(f"a card's {name} is longer than {MOST_VALUE_CHARACTERS} characters, the limit.")
    values = {name: " ".join(value.split()) for name, value in fields.items()}
    return {name: value for name, value in values.items() if not _WITHHELD.fullmatch(value)}


def _table_cards(text: str) -> Iterator[Fields]:
    names = "index", "name", "driver_model.current", "pci.bus_id", "memory.used", "memory.total"
    return (_known(dict(zip(names, card, strict=True))) for card in _TABLE_CARD.findall(text))


def _xml_cards(text: str) -> tuple[Fields, ...]:
    """`text` starts at the root, so it has no DTD, and thus no entities to expand."""
    try:
        gpus = ElementTree.fromstring(text).findall("gpu")
    except ElementTree.ParseError as error:
        raise InputError(
            f"the XML is cut off or damaged ({error}). Save `nvidia-smi -q -x` again."
        ) from error
    if len(gpus) > MOST_CARDS:
        raise InputError(f"the XML has {len(gpus):,} cards, and the limit is {MOST_CARDS}.")
    return tuple(
        _known({field: gpu.findtext(path, "") for field, path in _XML_PATHS.items()}) for gpu in gpus
    )


def _csv_reports(text: str) -> list[tuple[Fields, ...]]:
    reports: list[list[Fields]] = []
    header: list[str] = []
    delimiter = ","
    for line in text.splitlines():
        if _NOT_CSV.match(line):
            continue
        own = csv_delimiter(line)
        if {"name", "memory.total"} & set(map(_field, csv_cells(line, own))):
            header, delimiter = csv_cells(line, own), own
            reports.append([])
        elif header and _is_row(cells := csv_cells(line, delimiter), header):
            reports[-1].append(_csv_card(header, cells))
    return [tuple(report) for report in reports]


def _field(heading: str) -> str | None:
    return _COLUMNS.get(re.sub(r"^gpu|[\[(].*|[\W_]", "", heading.lower()))


def _is_row(cells: list[str], header: list[str]) -> bool:
    """A lone cell is a date or a note, unless it is all that is left of a card's row."""
    filled = [cell for cell in cells if cell]
    if len(filled) == 1 and len(header) > 1:
        return bool(re.match(r"(?i)\d+$|nvidia |geforce |tesla |quadro ", filled[0]))
    return bool(filled)


def _csv_card(header: list[str], cells: list[str]) -> Fields:
    if any(header[len(cells) :]) or any(cells[len(header) :]):
        raise InputError(
            f"the row that starts {', '.join(cells)[:60]!r} has {len(cells)} values, and its header "
            f"{len(header)}. Save it again:\n  {QUERY}"
        )
    fields = {}
    for heading, cell in zip(header, cells, strict=False):
        if field := _field(heading):
            unit = re.search(r"(?i)[kmg]i?b", heading)  # with `nounits`, only the heading has it
            is_bare = field.startswith("memory.") and cell[-1:].isdigit()
            fields[field] = f"{cell} {unit[0] if unit else 'MiB'}" if is_bare else cell
    return _known(fields)
