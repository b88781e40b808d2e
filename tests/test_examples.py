import runpy

from tests.support.samples import ROOT


def example(name):
    return runpy.run_path(str(ROOT / "examples" / name))["main"]


def test_custom_head_learns():
    losses = example("custom_head.py")()
    assert losses[0] > 0.6 and losses[-1] < 0.1
