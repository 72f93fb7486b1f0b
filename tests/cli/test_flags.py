"""Commands and flags are a promise: one may be added here, but none renamed or removed."""

import re
from pathlib import Path

import typer

from ude.cli.main import app

COMMANDS = {
    "train": "config overrides --out= --overwrite --resume --distributed",
    "check": "config overrides",
    "simulate": "config overrides --out= --overwrite --gradient",
    "attractors": "config overrides --out= --overwrite",
    "predict": "run --data= --times= --warmup= --bands --observations --model= --out= --overwrite",
    "sample": "run --chains= --draws= --warmup= --seed= --model= --overwrite",
    "profile": "run names --model= --overwrite",
    "discover": "run --term= --families= --max-terms= --model= --out= --overwrite",
    "compare": "runs --out= --overwrite",
    "export": "source --out= --overwrite",
}
GROUP = typer.main.get_command(app)


def spelling(command):
    """A flag that takes a value ends in =."""
    return " ".join(
        name + "=" * (name.startswith("-") and not each.is_flag)
        for each in command.params
        for name in (*each.opts, *each.secondary_opts)
    )


def test_the_commands_and_flags_stand():
    assert {name: spelling(command) for name, command in GROUP.commands.items()} == COMMANDS
    assert spelling(GROUP) == "--version"


def test_the_manual_lists_exactly_those():
    page = (Path(__file__).parents[2] / "docs" / "cli.md").read_text(encoding="utf-8")
    usage = re.findall(r"^ude (\w+)(.*(?:\n +.*)*)", page.split("```")[1], re.M)
    flags = re.compile(r"--[\w-]+").findall
    assert {name: set(flags(text)) for name, text in usage} == {
        name: set(flags(text)) for name, text in COMMANDS.items()
    }
