"""The two ways in which a model has no graph: it is sound but no family runs it, or its files are wrong."""

from strata_compile.formats.errors import InputError


class NoFamilyError(InputError):
    """Its experts can still be planned and built, and the rest may run in transformers."""

    def __init__(self, source: str, reason: str) -> None:
        super().__init__(source, reason)
        self.source, self.reason = source, reason  # a clause, to follow "since"

    def __str__(self) -> str:
        return f"{self.source}: the whole model cannot be compiled, since {self.reason}."


def faulty(source: str, cause: str) -> InputError:
    return InputError(f"{source}: {cause}.\nUse the model's original files, or convert it again.")
