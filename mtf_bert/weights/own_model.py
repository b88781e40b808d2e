"""Loads a source's weights into a `BertModel` that the caller built, in the caller's own graph and session."""

from mtf_bert.compat import mtf, tf
from mtf_bert.compat.internals import master_of
from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.declare import declared
from mtf_bert.config.variable_names import WORDS
from mtf_bert.messages import UserError, quote, warn
from mtf_bert.model.bert_model import BertModel
from mtf_bert.ops.graphs import downstream, upstream
from mtf_bert.plain.weights import encoder_weights, weight_records
from mtf_bert.weights.source import Source, summarise
from mtf_bert.weights.warm_start import WantedWeights, WarmStart, feed

_TABLE = WORDS.removeprefix("bert")
_ONLY_IN_TRAINING = ("dropout_prob", "initializer_range", "moe_loss_coef", "family")


def _first_use(variable: mtf.Variable, fed: set[mtf.Operation]) -> mtf.Operation | None:
    """Returns the first of the `fed` operations that depends on the variable."""
    return next((each for each in downstream(variable.graph.operations, variable.value) if each in fed), None)


def _variables_of(model: BertModel) -> dict[str, mtf.Variable]:
    """Returns a model's variables under a source's names, whatever its scope, and whatever else the graph holds."""
    table = model.get_embedding_table()
    graph, known = table.graph, weight_records(model.config, {})
    scope = upstream(graph.operations, [table.operation])[0].name.removesuffix(_TABLE)
    found = {
        "bert" + each.name.removeprefix(scope): each
        for each in graph.trainable_variables
        if each.name.startswith(f"{scope}/")
    }
    # The pre-training heads lie outside the scope. Each belongs to the first model whose states it meets.
    later = set(downstream(graph.operations, model.get_embedding_output()))
    tables = [each.value for each in graph.trainable_variables if each.name.endswith(_TABLE)]
    fed = {operation for each in tables for operation in downstream(graph.operations, each)}
    for each in graph.trainable_variables:
        _, is_head, name = f"/{each.name}".rpartition("/cls/")
        if is_head and _first_use(each, fed) in later:
            found[f"cls/{name}"] = each
    return {name: each for name, each in found.items() if name in known}


def load_into(source: Source, model: BertModel, session: tf.Session) -> None:
    """Adds nothing to the graph, which may be finalized, or frozen by a simulated TPU."""
    if not isinstance(model, BertModel):
        raise UserError(f"load_into needs a BertModel, and not {quote(model)}. Call it as load_into(model, session).")
    variables = _variables_of(model)
    masters = {name: master_of(each) for name, each in variables.items()}
    smallest = min(masters.values(), key=lambda each: each.shape.num_elements())
    if getattr(session, "graph", None) is not smallest.graph:
        raise UserError("load_into needs a tf.Session of the graph that the model was built in. Open one there.")
    start = WarmStart.checked(source, WantedWeights(masters, [each.name for each in encoder_weights(model.config)]))
    try:
        session.run(smallest)
    except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
        raise UserError(
            "the model's variables are not initialized, and doing that later would overwrite the loaded weights.\n"
            "Run tf.global_variables_initializer() before load_into."
        ) from None
    theirs, ours = ({key: getattr(each, key) for key in declared(BertConfig)} for each in (source.config, model.config))
    if changed := [key for key in theirs if theirs[key] != ours[key] and not key.endswith(_ONLY_IN_TRAINING)]:
        listed = ", ".join(f"{key} is {ours[key]}, not {theirs[key]}" for key in changed)
        warn(f"the model's config differs from that of {source.name}, so its outputs will too: {listed}.")
    if new := [name for name in masters if name not in start.stored]:
        warn(f"{source.name} has no weights for {summarise(new)}, which keep their random values.")
    feed(session, masters, {name: each.read for name, each in start.loaded.items()})
    session.run([each.copy_master_to_slices for name in start.loaded for each in variables[name].slices])
