"""What a release's user docs showed is still there, unless the changelog says what to do instead."""

import json
from pathlib import Path

import pytest

from tests.released import surface
from tests.support.samples import ROOT

SURFACES = sorted(Path(__file__).parent.glob("*/surface.json"))


def accepts_every_call(now, before):
    """Each is a signature as `surface` writes it."""
    now, before = ([each for each in text.strip("()").split(", ") if each] for text in (now, before))
    by_place = next((before[:n] for n, each in enumerate(before) if each.startswith("*")), before)
    return (
        [each.rstrip("=") for each in now[: len(by_place)]] == [each.rstrip("=") for each in by_place]
        and all(each in now or f"{each}=" in now or each == "*" for each in before)
        and all(each in before or each.endswith("=") or each.startswith("*") for each in now)
    )


def breaks(released, signatures, names):
    found = {
        name
        for name, before in released["signatures"].items()
        if not accepts_every_call(signatures.get(name, "(gone)"), before)
    }
    for group, before in released["names"].items():
        found |= set(before.split()) - set(names[group]) if group in names else {group}
    return found


@pytest.mark.parametrize("path", SURFACES, ids=lambda path: path.parent.name)
def test_every_break_is_in_the_changelog(path):
    listed = surface.listed_breaks((ROOT / "CHANGELOG.md").read_text())
    found = breaks(json.loads(path.read_text()), surface.signatures(), surface.names())
    assert {name for name in found if listed.isdisjoint([name, name.partition("=")[0]])} == set()


def test_a_break_is_found_and_the_changelog_can_name_it():
    released = {"signatures": {"load": "(a)", "Task.old": ""}, "names": {"mtf-bert old": "a", "run": "a b mode=c"}}
    found = breaks(released, {"load": "(a, b)"}, {"run": ["a"]})
    assert found == {"load", "Task.old", "mtf-bert old", "b", "mode=c"}
    changelog = "### Removed or renamed\n\n- `mtf-bert old` and `--b`: use `--a`.\n- `mtf_bert.load`\n\n### New\n- `c`"
    assert surface.listed_breaks(changelog) == {"mtf-bert old", "b", "load"}


def test_only_what_users_docs_show_is_kept():
    whole = {"signatures": {"Task.build": "()", "Task.inner": "()"}, "names": {"run": "seed hidden"}}
    shown = surface.shown_in({"api.md": "Task, build, --seed", "architecture.md": "inner hidden"}, whole)
    assert shown == {"signatures": {"Task.build": "()"}, "names": {"run": "seed"}}


def test_which_changes_of_a_signature_break_callers():
    assert all(accepts_every_call(now, "(a, b=, *, c=)") for now in ("(a, b=, d=, *, c=)", "(a=, b=, c=, **more)"))
    for now in ("(a, *, c=)", "(a, b=)", "(a, b, *, c=)", "(a, d=, b=, *, c=)", "(a, *, b=, c=)", "(a, b=, *, c=, d)"):
        assert not accepts_every_call(now, "(a, b=, *, c=)")
