import re
import shlex

import pytest

from mtf_bert.cli.definitions import SCRIPTS, SUBCOMMANDS
from mtf_bert.cli.flags import parse_flags
from mtf_bert.cli.main import mtf_bert
from mtf_bert.config.declare import declared, parse_values

COMMANDS = SCRIPTS | SUBCOMMANDS


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_a_valid_example_and_each_flag_once(name, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    assert mtf_bert([name, "--help"]) == 0
    text, settings = capsys.readouterr().out, COMMANDS[name].settings
    flags = re.findall(r"^  --(?:\[no\])?(\w+)", text, re.M)
    assert sorted(set(flags) - {"config"}) == sorted(declared(settings)) and len(set(flags)) == len(flags)
    example = text.partition("Example:\n")[2].partition("\n\n")[0].replace("\\\n", "")
    command, *arguments = shlex.split(example.strip().removeprefix("mtf-bert "))
    given = parse_flags(settings, arguments)[0]
    assert command == name and parse_values(settings, given).keys() <= set(flags[:12])


def test_the_overview_lists_every_command(capsys):
    assert mtf_bert([]) == 0
    assert sorted(re.findall(r"^  (\S+)  +\w", capsys.readouterr().out, re.M)) == sorted(COMMANDS)
