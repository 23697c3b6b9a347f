"""How every command reads its arguments."""

from typing import Any

from typer.core import TyperCommand, TyperOption

from strata_compile.cli.common.llama_flags import advice_on
from strata_compile.formats.errors import InputError


class Command(TyperCommand):
    """Says what usually lies behind a stray word: missing quotes, a missing flag, or one of llama.cpp's."""

    allow_extra_args = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """The parser would read llama.cpp's -ngl as three flags, and complain of -n."""
        options = [each for each in self.get_params(ctx) if isinstance(each, TyperOption)]
        takes_value = {flag: not each.is_flag for each in options for flag in each.opts}
        words, remarks = iter(args), []
        while (word := next(words, "--")) != "--":
            flag, has_value, _ = word.partition("=")
            if flag in takes_value:
                if takes_value[flag] and not has_value:
                    next(words, None)
            elif advice := advice_on(flag, takes_value):
                remarks.append(f"{flag} is llama.cpp's flag. {advice}")
        if remarks:
            raise InputError("\n".join(remarks))
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        if ctx.args:
            raise InputError(
                f"{' '.join(ctx.args)!r} follows no flag that could take it.\n"
                "Put a flag before each value, and quotes around a value with spaces. "
                f"`{ctx.command_path} --help` lists the flags."
            )
        return super().invoke(ctx)
