"""Coreference as a task. A row is a whole document."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mtf_bert.compat import mtf
from mtf_bert.config.variable_names import head_scope
from mtf_bert.graph.context import Context, Inputs
from mtf_bert.graph.loss import Loss
from mtf_bert.graph.task import Outputs, Predict, TaskOutput, Trained
from mtf_bert.messages import UserError
from mtf_bert.tasks.coreference import features
from mtf_bert.tasks.coreference.agent import Evidence, ranked_links
from mtf_bert.tasks.coreference.agent_file import save_agent, trained_epochs
from mtf_bert.tasks.coreference.cues import find_cues
from mtf_bert.tasks.coreference.document import Document
from mtf_bert.tasks.coreference.head_layers import WORD_INPUTS, HeadLayers, document_row
from mtf_bert.tasks.coreference.objectives import Objectives
from mtf_bert.tasks.coreference.plain import PlainDocument
from mtf_bert.tasks.coreference.predictions import clusters_of, linked_clusters, prediction
from mtf_bert.tasks.coreference.proposals import Proposals, span_logits, span_losses
from mtf_bert.tasks.coreference.ranker import PAIR_INPUTS, PLACES, rank
from mtf_bert.tasks.coreference.scores import count_document, score_counts
from mtf_bert.tasks.coreference.second_stage import train_cluster_ranker
from mtf_bert.tasks.coreference.settings import CoreferenceSettings
from mtf_bert.tasks.head_task import HeadTask
from mtf_bert.tasks.unit_scores import UnitScores
from mtf_bert.tokenization.tokenizer import Row, Tokenizer

_MENTION_INPUTS = (*PLACES, "mention_features", "clusters")


@dataclass
class Coreference(HeadTask):
    padded_dims = ("words", "mentions", "pairs")

    def __post_init__(self) -> None:
        # An agent ranks clusters, in place of linking each mention to its best antecedent.
        self.agent = self.extras and self.extras.choose(self.settings.cluster_ranking)
        if not isinstance(self.settings, CoreferenceSettings):
            self.settings = CoreferenceSettings(mentions=self.settings.mentions)

    def features(self) -> Mapping[str, tuple[str, ...]]:
        return WORD_INPUTS | dict.fromkeys(_MENTION_INPUTS, ("mentions",)) | dict.fromkeys(PAIR_INPUTS, ("pairs",))

    def feature_examples(self) -> Row:
        """Returns the smallest possible row, so that there are always `CANDIDATES` pairs for each mention."""
        return {name: [0] * (features.CANDIDATES if name in PAIR_INPUTS else 1) for name in self.features()}

    def graph_variant(self) -> bool:
        """Says whether the outputs include the pairs' states, which are large."""
        return self.agent is not None

    def parameter_groups(self) -> Mapping[str, float]:
        return {f"^{head_scope(self.name)}/": self.settings.head_lr_ratio}

    def build(self, inputs: Inputs, context: Context) -> TaskOutput:
        layers = HeadLayers(context, self.name)
        words = layers.word_states(inputs, self.max_seq_length)
        ranking = rank(layers, words, inputs)
        is_mention = mtf.to_float(mtf.greater(inputs["clusters"], 0))
        weights = is_mention * inputs["is_real"]

        objectives = Objectives(ranking.scores, ranking.targets, inputs["clusters"], self.settings.costs())
        stages = self.settings.stages()
        if context.is_training:
            progress = context.progress()
            losses = mtf.add_n([getattr(objectives, name)() * _within(progress, *span) for name, span in stages])
        else:
            losses = getattr(objectives, stages[-1][0])()
        of_spans = span_losses(span_logits(layers, words, inputs), inputs["first"], inputs["last"], is_mention)
        outputs = {
            "scores": ranking.scores,
            **({"pair_states": ranking.pair_states} if self.graph_variant() else {}),
            "loss": mtf.reduce_sum(losses * is_mention, output_shape=of_spans.shape),
            "weight": mtf.reduce_sum(is_mention, output_shape=of_spans.shape),
        }
        return TaskOutput(
            {
                f"{self.name}_loss": Loss.of(losses, weights),
                "mention_loss": Loss(mtf.reduce_sum(of_spans * inputs["is_real"]), mtf.reduce_sum(weights)),
            },
            outputs,
        )

    def after_training(self, trained: Trained) -> None:
        epochs, documents = self.settings.cluster_epochs, trained.eval_examples
        if not epochs or trained_epochs(trained.source, self.name) == epochs:
            return

        def score(links: list[list[int]]) -> Mapping[str, float]:
            return self.score(documents, list(map(self._linked, documents, links)))

        examination = Examination(self.name, self.head, replace(self.settings, mentions=None), self.max_seq_length)
        agent, history = train_cluster_ranker(trained, epochs, examination, score)
        save_agent(agent, trained.source, self.name, history)

    def after_first_pass(self, examples: Sequence[Document], predict: Predict) -> Sequence[Document]:
        """Proposes mentions for plain text, and for all documents if none marks any."""
        asked, are_marked = self.settings.mentions, any(each.clusters for each in examples)
        if asked == "given" and examples and not are_marked:
            raise UserError("the input marks no mentions. Give a CoNLL-2012 file that does, or leave out --mentions.")
        lacks = [asked == "proposed" or not are_marked or isinstance(each, PlainDocument) for each in examples]
        if not any(lacks):
            return examples
        proposed = iter(predict(Proposals(self.name, self.max_seq_length), list(itertools.compress(examples, lacks))))
        return [next(proposed) if is_lacking else each for each, is_lacking in zip(examples, lacks, strict=True)]

    def encode(self, example: Document, tokenizer: Tokenizer) -> list[Row]:
        mentions = example.mentions
        cues = find_cues(example, mentions)
        back = features.candidates(cues)
        cluster_of = {mention: number for number, cluster in enumerate(example.clusters, 1) for mention in cluster}
        after = np.minimum(cues.end, len(example.words) - 1)
        places = (cues.start, cues.end - 1, cues.head, np.maximum(cues.start - 1, 0), after)
        arrays = [*places, features.mention_features(cues), np.array([cluster_of[each] for each in mentions], int)]
        arrays += [back, *features.pair_features(cues, back)]
        named = {name: x.ravel().tolist() for name, x in zip(_MENTION_INPUTS + PAIR_INPUTS, arrays, strict=True)}
        return [document_row(example, tokenizer) | named | {"_back": back, "_genders": cues.gender}]

    def decode(self, example: Document, rows: Sequence[Row], outputs: Outputs) -> Any:
        if self.agent:
            return self._linked(example, self.agent.links(_evidence(rows[0], outputs)))
        return self._linked(example, ranked_links(outputs["scores"][0], rows[0]["_back"]))

    def _linked(self, example: Document, links: Sequence[int]) -> dict[str, Any]:
        return prediction(example, linked_clusters(example.mentions, links, self.head.has_singletons is not False))

    def score(self, examples: Sequence[Document], predictions: Sequence[Any]) -> Mapping[str, float]:
        return self.unit_scores(examples, predictions).whole()

    def unit_scores(self, examples: Sequence[Document], verdicts: Sequence[Any]) -> UnitScores:
        pairs = [(each.clusters, clusters_of(found)) for each, found in zip(examples, verdicts, strict=True)]
        counts = [count_document(*pair) for pair in pairs]
        mentions = ([set(itertools.chain(*clusters)) for clusters in pair] for pair in pairs)
        mention_counts = np.array([(len(a & b), len(a) + len(b)) for a, b in mentions])

        def of(drawn: np.ndarray) -> dict[str, float]:
            scores, (both, either) = score_counts([counts[n] for n in drawn]), mention_counts[drawn].sum(0)
            scores["mention_f1"] = 2 * both / max(either, 1)
            return {f"eval_{name}": value for name, value in scores.items() if name.endswith("_f1")}

        return UnitScores(len(pairs), "documents", of)


class Examination(Coreference):
    """Predicts what the cluster ranker sees of a document."""

    def graph_variant(self) -> bool:
        return True

    def decode(self, example: Document, rows: Sequence[Row], outputs: Outputs) -> Evidence:
        return _evidence(rows[0], outputs)


def _evidence(row: Row, outputs: Outputs) -> Evidence:
    scores, states = (outputs[name][0, : len(row["_back"])].copy() for name in ("scores", "pair_states"))
    return Evidence(scores, row["_back"], states, row["_genders"], np.array(row["clusters"], int))


def _within(progress: mtf.Tensor, start: float, end: float) -> mtf.Tensor:
    return mtf.to_float(mtf.greater_equal(progress, start)) * mtf.to_float(mtf.less(progress, end))
