"""The Strata engine's environment switches. Flags beat them."""

import re
from collections.abc import Mapping
from dataclasses import replace

from strata_compile.formats.errors import InputError
from strata_compile.planner.options import PlanOptions

_CAPACITY_AWARE = "STRATA_PEER_CAPACITY_AWARE"
_HOT = "STRATA_PEER_HOT"
_HOT_AT = "STRATA_PEER_HOT_AT"


def with_environment(options: PlanOptions, variables: Mapping[str, str], *, has_profile: bool) -> PlanOptions:
    """`options` with what the variables add. As in the engine, a switch without its prerequisite is idle."""
    if options.policy is None and variables.get(_CAPACITY_AWARE) == "1" and options.peer_device:
        if not has_profile:
            raise InputError(f"{_CAPACITY_AWARE}=1 needs a profile. Add --expert-profile FILE, or unset it.")
        return replace(options, policy="capacity-aware")
    if options.policy != "legacy":
        return options
    if hot := variables.get(_HOT, "").strip():
        if not re.fullmatch(r"0?\.[0-9]+|0\.?|1(\.0*)?", hot):
            raise InputError(f"{_HOT} is {hot!r}. Set it to a fraction from 0 to 1, or unset it.")
        options = replace(options, peer_hot=float(hot))
    if hot_at := variables.get(_HOT_AT, "").strip():
        if not re.fullmatch(r"[0-9]{1,9}", hot_at):
            raise InputError(f"{_HOT_AT} is {hot_at!r}. Set it to a rank of up to nine digits, or unset it.")
        options = replace(options, peer_hot_at=int(hot_at))
    return options
