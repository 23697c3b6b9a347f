"""The list of commands."""

from typing import Annotated

import typer

from strata_compile.cli.bench import bench
from strata_compile.cli.build import build
from strata_compile.cli.chat import chat
from strata_compile.cli.common.command import Command
from strata_compile.cli.demo import demo
from strata_compile.cli.explain import explain
from strata_compile.cli.export import export
from strata_compile.cli.generate import generate
from strata_compile.cli.plan import plan
from strata_compile.cli.probe import probe
from strata_compile.cli.profile import profile
from strata_compile.cli.serve import serve
from strata_compile.cli.simulate import simulate
from strata_compile.cli.verify import verify

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # plain help and usage errors, in which brackets are only brackets
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (serve, chat, generate, demo, probe, plan, explain, simulate, export, build, verify, bench):
    app.command(cls=Command)(command)
app.add_typer(profile)


def _show_version(wanted: bool) -> None:
    if not wanted:
        return
    from importlib import metadata

    try:
        print(f"strata-compile {metadata.version('strata-compile')}")
    except metadata.PackageNotFoundError:
        print("strata-compile (a source tree, not installed)")
    raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Plan, compile and run a Mixture-of-Experts model on the GPUs you have."""
