"""Our calls of cuDNN are those that JAX writes, and the check on the device notices a kernel that is wrong."""

import pytest

jax = pytest.importorskip("jax")

from jax._src.cudnn import fused_attention_stablehlo as theirs  # noqa: E402

from mtf_bert.xla import attention_check, cudnn, jax_internals  # noqa: E402
from mtf_bert.xla.processors import Processors  # noqa: E402
from tests.support.cudnn import calls_in, without_cudnn  # noqa: E402
from tests.support.processes import on_processes  # noqa: E402

PLAIN = cudnn.Attention(3, 32, 48, 2, 16, "bfloat16")
FORMS = {
    "lengths": PLAIN,
    "lengths, dropout": PLAIN._replace(dropout=0.25, seed=7, dtype="float16"),
    "bias": PLAIN._replace(bias_heads=1),
    "trained bias, dropout": PLAIN._replace(bias_heads=2, trains_bias=True, dropout=0.25, seed=7),
}


def written_by_jax(call):
    """Returns its program, whose arguments are those of our forward call, and then the output's gradient."""

    def attend(queries, keys, values, *hiding):
        given = dict(zip(["bias"] if call.bias_heads else ["q_seqlen", "kv_seqlen"], hiding, strict=True))
        kind = theirs.MaskType.NO_MASK if call.bias_heads else theirs.MaskType.PADDING
        options = {"scale": call.width**-0.5, "mask_type": kind, "seed": call.seed, "dropout_rate": call.dropout}
        return theirs.dot_product_attention(queries, keys, values, **given, **options)

    def both_ways(*arguments):
        output, backward = jax.vjp(attend, *arguments[:-1])
        return output, backward(arguments[-1])[: 3 + call.trains_bias]

    forward = call.forward()
    shapes = [jax.ShapeDtypeStruct(*each) for each in (*forward.arguments, forward.results[0])]
    return jax.jit(both_ways).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()


def without_defaults(value):
    """XLA reads the config as a protocol buffer, where an absent field is zero, empty or an enum's first name."""
    if not isinstance(value, dict):
        return value
    fields = {name: without_defaults(each) for name, each in value.items()}
    return {name: each for name, each in fields.items() if each not in (0, "0", [], {}, "", "PRIMITIVE_TYPE_INVALID")}


@pytest.mark.parametrize("call", FORMS.values(), ids=FORMS)
def test_each_field_is_as_jax_writes_it(call, monkeypatch):
    monkeypatch.setattr(theirs, "check_cudnn_version", lambda: 91100)
    monkeypatch.setattr(theirs, "should_export_dbias", lambda *_: call.trains_bias)  # JAX asks even for a mask's
    for name in ("check_compute_capability", "is_cuda_compute_capability_equal"):
        monkeypatch.setattr(theirs, name, lambda _: True, raising=False)
    expected = calls_in(written_by_jax(call))
    (forward,), (backward,) = (calls_in(each.body) for each in (call.forward(), call.backward()))
    for ours, other in zip((forward, backward), expected, strict=True):
        assert ours.target == other.target
        assert (ours.operand_types, ours.result_types) == (other.operand_types, other.result_types)
        assert ours.layouts == other.layouts
        assert without_defaults(ours.config) == without_defaults(other.config)

    # Operands of equal types could be swapped, so follow each by name. JAX's output is a transpose, with a new name.
    *given, output, statistics, dy = (f"%x{n}" for n in range(len(call.backward().arguments)))
    assert forward.operands == given and expected[0].operands == [f"%arg{n}" for n in range(len(given))]
    names = {f"%arg{n}": name for n, name in enumerate([*given, dy])}
    found = [names.get(each, statistics if "#" in each else output) for each in expected[1].operands]
    assert backward.operands == found


@pytest.mark.parametrize(
    ("form", "fault", "finding"),
    [
        ("lengths, dropout", None, None),
        ("trained bias, dropout", None, None),
        ("bias", "scale", "its output is off"),
        ("lengths", "lengths", "its output is off"),
        ("lengths, dropout", "mask", "gradient is off"),
        ("lengths", "absent", "XLA refused it: NOT_FOUND"),
    ],
)
def test_the_check_passes_only_a_kernel_that_is_right(form, fault, finding, monkeypatch):
    monkeypatch.setenv("MTF_BERT_CACHE", "")
    if fault != "absent":
        working = jax_internals.Compiler.compile
        monkeypatch.setattr(jax_internals.Compiler, "compile", lambda self, x: working(self, without_cudnn(x, fault)))
    processors = Processors("cpu")
    processors.arrange([1])
    found = attention_check.disagreement(processors, [1], FORMS[form])
    assert finding in found if finding else found is None


@pytest.mark.slow
def test_several_processes_go_on_after_a_kernel_is_refused():
    def work():
        processors = Processors("cpu")
        processors.arrange([2])
        return attention_check.disagreement(processors, [2], PLAIN), processors.start_all_reduce("add", [3])()

    refusal, total = on_processes(2, work)
    assert "XLA refused it" in refusal and total == [6]
