"""strata-compile profile"""

import typer

from strata_compile.cli.common.command import Command
from strata_compile.cli.profile.merge import merge
from strata_compile.cli.profile.record import record
from strata_compile.cli.profile.show import show

profile = typer.Typer(
    name="profile",
    help="Record, combine and compare profiles. A profile says which experts a workload uses.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
for command in (record, merge, show):
    profile.command(cls=Command)(command)
