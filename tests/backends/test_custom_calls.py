"""Operations that XLA writes as custom calls keep their targets."""

from numpy.testing import assert_allclose

from mtf_bert import Loss, Task, TaskOutput, finetune
from mtf_bert.compat import mtf, tf
from tests.support.finetuning import from_nothing
from tests.support.processes import needs_jax
from tests.support.samples import logged


class Orthogonal(Task):
    def features(self):
        return {}

    def build(self, inputs, context):
        model = context.encoder(inputs)
        basis = mtf.stop_gradient(context.weights("basis", [model.model_dim, mtf.Dimension("few", 3)], 1.0))
        basis = mtf.slicewise(lambda x: tf.linalg.qr(x)[0], [basis], basis.shape, basis.dtype, splittable_dims=[])
        lengths = mtf.square(mtf.einsum([model.get_pooled_output(), basis], reduced_dims=[model.model_dim]))
        return TaskOutput({"length": Loss.of(lengths, inputs["is_real"])})


@needs_jax
def test_a_task_with_a_qr_decomposition_trains_on_pjrt(tmp_path):
    examples, settings = [{"text": f"w{n} w{n + 1}"} for n in range(8)], from_nothing(tmp_path) | {"num_train_steps": 2}
    in_session, compiled = (finetune(Orthogonal(), examples, **settings, **x) for x in ({}, {"platform": "cpu"}))
    assert_allclose(logged(compiled), logged(in_session), atol=1e-4, rtol=0)
