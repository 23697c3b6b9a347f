"""docs/commands.md against the real command line, whose names must last."""

import json
import re
from pathlib import Path

import typer

from strata_compile.cli.app import app
from support.command import run

CHECKOUT = Path(__file__).parents[2]
PAGE = (CHECKOUT / "docs" / "commands.md").read_text(encoding="utf-8")
VARIABLE = r"\bSTRATA_[A-Z0-9_]*[A-Z0-9]\b"


def table(heading):
    """From the first cell of each row to the second."""
    rows = PAGE.partition(f"\n| {heading} |")[2].partition("\n\n")[0].splitlines()[2:]
    return dict(row[2:-2].split(" | ") for row in rows)


def real_flags(group, path=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from real_flags(command, f"{name} ")
        else:
            flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
            yield path + name, {flag for flag in flags if flag.startswith("-")} - {"--output"}


def test_it_lists_each_command_with_its_flags():
    listed = {}
    for usage in table("command"):
        groups = (row for name in re.findall(r"\[([A-Z]+)\]", usage) for row in table(f"`{name}`"))
        flags = re.findall(r"(?<!\w)--?[a-z][a-z-]*", " ".join([usage, *groups]))
        listed[re.match(r"`([a-z]+( [a-z]+)?)", usage)[1]] = set(flags)
    assert listed == dict(real_flags(typer.main.get_command(app)))


def test_it_lists_each_variable():
    packages = "cli", "codegen", "engine", "families", "formats", "integrations", "planner", "runtime"
    sources = (
        path.read_text(encoding="utf-8") for name in packages for path in (CHECKOUT / name).rglob("*.py")
    )
    used = {variable for source in sources for variable in re.findall(VARIABLE, source)}
    assert set(re.findall(VARIABLE, " ".join(table("variable")))) == used


def test_it_lists_the_keys_of_what_needs_no_weights(small, tmp_path):
    def keys(*rows):
        return {key for row in rows for key in re.findall(r"`(\w+)`", table("of")[row])}

    def printed(*arguments):
        return json.loads(run(*arguments, "--json").stdout)

    artifact, trace = tmp_path / "artifact", tmp_path / "trace.csv"
    plan = printed("plan", small.path, "--gpu", "RTX 3090")
    ids = range(plan["model"]["top_k"])
    rows = [["seq", "pos", "layer", *(f"e{k}" for k in ids)], [0, 0, 1, *ids], [0, 0, 2, *ids]]
    trace.write_text("".join(",".join(map(str, row)) + "\n" for row in rows), encoding="utf-8")
    assert set(printed("build", small.path, "--gpu", "RTX 3090", "-o", artifact)) == keys("`plan`", "`build`")
    assert set(printed("explain", artifact)) == keys("`plan`", "`explain`")
    replay, shown = printed("simulate", artifact, "--trace", trace), printed("profile", "show", trace)
    for row, document in {
        "`plan`": plan,
        "a plan's model": plan["model"],
        "a plan's card": plan["cards"][0],
        "a plan's host": plan["host"],
        "times": plan["times"],
        "`simulate`": replay,
        "a simulated card": replay["cards"][0],
        "`profile merge`": printed("profile", "merge", trace, trace, "-o", tmp_path / "merged.json"),
        "`profile show`": shown,
        "a shown profile": shown["profiles"][0],
    }.items():
        assert set(document) == keys(row), row
