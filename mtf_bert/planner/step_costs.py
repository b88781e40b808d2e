"""Follows a whole training step, on shapes alone: the task's encoders and heads, then their weights."""

import math

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.derived import generator_config, teacher_config
from mtf_bert.layout.plan import Plan
from mtf_bert.planner.encoder_costs import EncoderCosts
from mtf_bert.planner.machines import Machine
from mtf_bert.planner.tally import FLOAT32, Dim, Shape, Tally
from mtf_bert.planner.weight_costs import count_weights
from mtf_bert.planner.workload import Workload

_FIRST = ("first", 1)


def _encoder(tally: Tally, config: BertConfig, scope: str, outputs: list[Dim], tables_of: str = "") -> EncoderCosts:
    states = [
        ("seq", tally.workload.max_seq_length) if x == _FIRST and config.pooling == "mean" else x for x in outputs
    ]
    encoder = EncoderCosts(tally, config, scope, states, tables_of)
    if _FIRST in outputs and config.pooling == "mean":
        tally.all_reduce((encoder.batch, encoder.hidden), (encoder.seq,), forward=1, width=FLOAT32)
    if config.head_transform:  # there is no pooler
        return encoder
    inputs = (("hidden_in", config.d_model),)
    if _FIRST in outputs:
        encoder.dense(f"{scope}/pooler", (encoder.batch,), inputs, (encoder.hidden,))
    else:  # stored, but never used
        tally.weight(f"{scope}/pooler/kernel", (*inputs, encoder.hidden))
        if config.use_bias:
            tally.weight(f"{scope}/pooler/bias", (encoder.hidden,))
    return encoder


def _transform(tally: Tally, encoder: EncoderCosts, name: str, rows: Shape, output: Dim) -> None:
    source = encoder.hidden
    if output == source:
        tally.gather((*rows, source), source, forward=1)
        source = ("hidden_in", source[1])
    encoder.dense(name, rows, (source,), (output,))
    encoder.activate((*rows, output))
    tally.keep((*rows, output))


def _masked_lm(tally: Tally, encoder: EncoderCosts, scope: str, predictions: Dim) -> None:
    rows, table = (encoder.batch, predictions), (encoder.vocab, encoder.embedding)
    states, logits = (*rows, encoder.embedding), (*rows, encoder.vocab)
    _transform(tally, encoder, f"{scope}/transform/dense", rows, encoder.embedding)
    encoder.normalize(f"{scope}/transform", rows, encoder.embedding)
    name = encoder.table if tally.workload.config.tie_word_embeddings else f"{scope}/decoder"
    tally.weight(name, table, rows, is_cast=True)
    tally.weight(f"{scope}/output_bias", (encoder.vocab,), rows)
    tally.product(states, table, logits)
    tally.all_reduce(states, table, backward=1)
    tally.keep(logits)
    tally.pointwise(logits, 2)
    tally.all_reduce(rows, logits, forward=1)
    tally.all_reduce(rows, logits, forward=2, width=FLOAT32)


def _predictions(tally: Tally) -> Dim:
    """An axis that splits only the sequence shares out the predictions too."""
    count, rules = tally.workload.max_predictions_per_seq, tally.plan.rules
    is_shared_out = tally.plan.parts("seq") > 1 and [*rules.values()].count(rules["seq"]) == 1
    return ("seq", count + -count % tally.plan.parts("seq")) if is_shared_out else ("predictions", count)


def _task(tally: Tally, workload: Workload) -> None:
    config, seq = workload.config, ("seq", workload.max_seq_length)
    predictions, labels = _predictions(tally), (("labels", workload.num_labels),)
    if workload.teacher_hidden_size:
        teacher = _encoder(tally, teacher_config(config, workload.teacher_hidden_size), "teacher", [seq])
        teacher.dense("teacher/heads/positions", (teacher.batch, seq), (teacher.hidden,), (("score", 1),))
    if workload.objective == "mlm":
        model = _encoder(tally, config, "bert", [predictions, *[_FIRST] * workload.next_sentence])
        _masked_lm(tally, model, "cls/predictions", predictions)
        if workload.next_sentence:
            model.dense("cls/seq_relationship", (model.batch,), (model.hidden,), (("class", 2),))
    elif workload.objective == "electra":
        small = generator_config(config, workload.generator_hidden_size)
        generator = _encoder(tally, small, "generator", [predictions], tables_of="bert")
        _masked_lm(tally, generator, "generator/cls/predictions", predictions)
        tally.gather((generator.batch, predictions, generator.vocab), predictions, forward=1)
        sampled = (generator.batch, ("predictions", workload.max_predictions_per_seq))
        tally.pointwise((*sampled, generator.vocab), 2, FLOAT32)
        tally.all_reduce(sampled, (generator.vocab,), forward=2, width=FLOAT32)
        generators = tally.bytes_kept
        model = _encoder(tally, config, "bert", [seq])
        if workload.target.is_gpu:  # its compiler finishes with the generator before it starts the discriminator
            tally.bytes_kept = max(generators, tally.bytes_kept - generators)
        _transform(tally, model, "discriminator/dense", (model.batch, seq), model.hidden)
        model.dense("discriminator/prediction", (model.batch, seq), (model.hidden,), (("replaced", 1),))
    else:
        length = _FIRST if workload.objective == "classification" else seq
        model = _encoder(tally, config, "bert", [length])
        if config.head_transform:
            _transform(tally, model, "cls/predictions/transform/dense", (model.batch, length), model.embedding)
            model.normalize("cls/predictions/transform", (model.batch, length), model.embedding)
        model.dense("heads/task", (model.batch, length), (model.hidden,), labels, has_bias=config.heads_have_bias)


def tally_step(workload: Workload, plan: Plan, machine: Machine) -> Tally:
    tally = Tally(workload, plan, machine.devices, machine.kind == "tpu")
    _task(tally, workload)
    count_weights(tally)
    return tally


def count_parameters(tally: Tally, scope: str = "") -> int:
    """Without padding: the values that a checkpoint holds under `scope`, less the optimizer's."""
    chosen = (weight for name, weight in tally.weights.items() if name.startswith(scope))
    return sum(weight.copies * math.prod(size for _, size in weight.shape) for weight in chosen)
