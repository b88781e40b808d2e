"""The `one_device` run's program and input, for tests that drive the `model_fn` themselves."""

from mtf_bert import BertConfig
from mtf_bert.data.manifest import RecordFolder
from mtf_bert.data.masking import Masking
from mtf_bert.data.pretraining_batches import own_batches
from mtf_bert.data.stream import Order
from mtf_bert.executors.program import Program
from mtf_bert.objectives.masked_lm import MaskedLM
from mtf_bert.optim.schedule import Recipe
from mtf_bert.storage.run_folder import RunFolder
from tests.support.samples import CONFIG


def make_program(backend, folder, config=None):
    return Program(MaskedLM.of({}), config or BertConfig(**CONFIG), backend, RunFolder(str(folder)), Recipe(0.01, 6, 2))


def input_fn(inputs, part, first_step=0):
    folder = RecordFolder(inputs["input_train_files"])
    order, masking = Order(0, 65536, single_pass=part != "train"), Masking(folder.vocabulary(), 4)

    def batches(params):
        return own_batches(
            folder.records(part), order, 8, first_step, length=24, masking=masking, next_sentence=True, is_packed=True
        )

    return batches
