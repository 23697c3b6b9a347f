"""How every command reads its arguments."""

from typing import Any

from typer.core import TyperCommand

from strata_compile.formats.errors import InputError


class Command(TyperCommand):
    """Says what usually lies behind a stray word: missing quotes, or a missing flag."""

    allow_extra_args = True

    def invoke(self, ctx: Any) -> Any:
        if ctx.args:
            raise InputError(
                f"{' '.join(ctx.args)!r} follows no flag that could take it.\n"
                "Put a flag before each value, and quotes around a value with spaces. "
                f"`{ctx.command_path} --help` lists the flags."
            )
        return super().invoke(ctx)
