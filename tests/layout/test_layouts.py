import contextlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtf_bert import UserError, register_layout
from mtf_bert.layout import registry
from mtf_bert.layout.notation import parse_mesh, spell
from mtf_bert.layout.plan import make_plan


@pytest.mark.parametrize(
    ("mesh", "layout", "devices", "expected"),
    [
        (None, None, 1, ("all:1", "")),
        (None, None, 4, ("data:4", "batch:data")),
        (None, "num_heads:all", 2, ("all:2", "num_heads:all")),
        ("all:8", "heads", 1, ("all:8", "num_heads:all")),
        ("b:4, m:2", None, 1, ("b:4,m:2", "batch:b,num_heads:m,intermediate:m,vocab:m,experts:m")),
        (
            "model:2,x:4",
            "Two-Dimensional",
            1,
            ("model:2,x:4", "batch:x,num_heads:model,intermediate:model,vocab:model,experts:model"),
        ),
    ],
)
def test_plans(mesh, layout, devices, expected):
    plan = make_plan(mesh, layout, devices)
    assert (plan.mesh_shape, plan.layout) == expected


@pytest.mark.parametrize(
    ("mesh", "layout", "message"),
    [
        ("all:8", "num_head:all", "Did you mean 'num_heads'"),
        ("all:8", "num_heads:model", "the mesh all:8 lacks"),
        ("all:8", "batch:all,num_heads:all", "'batch' and 'num_heads' of the attention scores"),
        ("all:8", "megatorn", "Did you mean 'megatron'"),
        ("all:8", "two_dimensional", "needs a mesh like"),
        ("a:2,b:2", "batch:a,batch:b", "over both"),
        ("8", None, "like all:8"),
        ("all:0", None, "size from 1"),
        ("a:2,a:2", None, "twice"),
        ("a:1000,b:1000", None, "limit"),
    ],
)
def test_bad_plans(mesh, layout, message):
    with pytest.raises(UserError, match=message):
        make_plan(mesh, layout)


def test_a_batch_that_does_not_divide_gets_the_nearest_sizes():
    with pytest.raises(UserError, match="Use 28 or 32"):
        make_plan("all:4", "batch:all").check_divides("batch", 30, "--train_batch_size")


def test_users_add_layouts_by_call_file_or_folder(monkeypatch):
    monkeypatch.setattr(registry, "REGISTERED_LAYOUTS", {})
    register_layout("mine", {"vocab": "x"})
    Path("wide.toml").write_text('\ufeff[rules]\r\nintermediate = "x"\r\n')
    assert make_plan("all:2", "mine").layout == "vocab:all"
    assert make_plan("all:2", "wide.toml").layout == "intermediate:all"
    monkeypatch.setenv(registry.PATH_VARIABLE, ".")
    assert make_plan("all:2", "wide").layout == "intermediate:all"
    with pytest.raises(UserError, match="taken"):
        register_layout("heads", "vocab:x")


@given(st.dictionaries(st.from_regex(r"[a-z_]{1,5}", fullmatch=True), st.integers(1, 8), max_size=4))
def test_a_mesh_reads_back(mesh):
    assert list(parse_mesh(spell(mesh)).items()) == list(mesh.items())


@given(*[st.lists(st.sampled_from(["a", "batch", "heads", ":", ",", " ", "2", "0", "-", "²", "\n"])).map("".join)] * 2)
def test_any_text_gives_a_sound_plan_or_a_message(mesh, layout):
    with contextlib.suppress(UserError):
        plan = make_plan(mesh, layout)
        assert plan.size >= 1 and set(plan.rules.values()) <= set(plan.mesh)
