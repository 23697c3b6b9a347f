"""Cluster files whose hosts must share a model."""

from support.artifacts import machine_for

NETWORK = '[network]\nbandwidth = "10 GB/s"\nlatency = "5 us"\n'


def write_cluster(path, cards=1, **slot_limits):
    """A host of each name, whose cards each hold so many experts and whose RAM holds none."""
    card = f'[[host.gpu]]\nname = "H200"\narch = "{machine_for().gpus[0].arch}"\n'
    hosts = (
        f'[[host]]\nname = "{name}"\nram = "1 KiB"\n' + f"{card}max_experts = {limit}\n" * cards
        for name, limit in slot_limits.items()
    )
    path.write_text(NETWORK + "".join(hosts))
    return path
