"""Finds hard negatives for training, with an embedding model."""

import contextlib
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mtf_bert.commands import streams
from mtf_bert.commands.inference import checked_source, open_encoder
from mtf_bert.config.declare import make_settings
from mtf_bert.config.finetuning import ColumnSettings, TableSettings
from mtf_bert.config.using import MiningSettings
from mtf_bert.messages import UserError, each_warning_once, say, warn
from mtf_bert.serving.encoder import Encoder, served_length
from mtf_bert.tasks.kind import json_lines
from mtf_bert.tasks.vectors import best_first, similarities
from mtf_bert.text import qrels
from mtf_bert.text.columns import TITLE, accounting
from mtf_bert.text.inputs import DOCUMENTS, stream_inputs
from mtf_bert.text.pairs import read_pairs
from mtf_bert.text.retrieval import Triplet, passages_in
from mtf_bert.text.rows import Table, column_key, is_unnamed
from mtf_bert.text.tables import USUAL_LABEL
from mtf_bert.tokenization.tokenizer import LostText, Tokenizer

_ABOUT_NEGATIVES = re.compile(r"(^|_)(hard)?neg(ative)?s?(_|\d|$)")


def _other_cells(table: Table) -> dict[str, dict[str, Any]]:
    """Returns, by each row's place, its cells that go into the output. Those about its negatives would be stale."""
    others = (key for key in table.columns if key not in table.taken and key not in ("anchor", "positive"))
    table.copied.extend(key for key in others if not (is_unnamed(key) or _ABOUT_NEGATIVES.search(key)))
    return {
        table.place(line): {table.name_of(key): cells[key] for key in table.copied if key in cells}
        for line, cells in table.rows
    }


def _read_rows(path: str, settings: MiningSettings) -> tuple[Sequence[Triplet], Sequence[str], Mapping[str, Any]]:
    """Returns the rows, the documents of their corpus if they have one, and the `_other_cells` of their table."""
    with accounting(settings.ignore_columns, has_labels=True, takes_pairs=True) as tables:
        if qrels.is_collection(path):
            return *qrels.read_judged_triplets(path, settings.encoding), {}
        columns = TableSettings(
            text_column=settings.text_column,
            text_pair_column=settings.text_pair_column,
            label_column=(settings.label_column or USUAL_LABEL,),
        )
        rows = read_pairs(path, columns, settings.encoding, needs_triplets=True)
        return [each for each in rows if isinstance(each, Triplet)], (), _other_cells(tables[-1])


def _read_passages(path: str, settings: MiningSettings) -> dict[str, str]:
    """Maps each passage to its text without its title, which is how a table of pairs may give it."""
    found, columns = {}, ColumnSettings(ignore_columns=settings.ignore_columns)
    for example, cells in stream_inputs(path, columns, settings.encoding, False, DOCUMENTS._replace(flag="")):
        title = next((str(cell).strip() for name, cell in cells.items() if column_key(name) == TITLE and cell), "")
        if example.text.strip():
            found[example.text] = example.text.removeprefix(title)
    return found


def _token_keys(texts: Iterable[str], tokenizer: Tokenizer) -> dict[str, bytes]:
    """Gives the same key to texts that the model reads alike. Spacing never counts."""
    keys = {}
    for piece in streams.pieces(dict.fromkeys(texts), len, False):
        for text, row in zip(piece, tokenizer.rows([(" ".join(x.split()), None) for x in piece]), strict=True):
            keys[text] = hashlib.blake2b(np.array(row["input_ids"], np.int32).tobytes(), digest_size=12).digest()
    return keys


def _vectors(model: Encoder, texts: Sequence[str], role: str) -> np.ndarray:
    pieces = streams.with_progress(streams.pieces(texts, len, False), "embedding", len(texts))
    return np.concatenate([model.embed(piece, prompt_name=role) for piece in pieces])


def _nearest(scores: np.ndarray, positives: list[int], barred: list[int], settings: MiningSettings) -> list[int]:
    ceiling = np.inf if settings.margin is None else scores[positives].min() - settings.margin
    scores[barred] = -np.inf
    if settings.skip_top:
        scores[best_first(scores, settings.skip_top)] = -np.inf
    scores[scores > ceiling] = -np.inf
    return [place for place in best_first(scores, settings.negatives) if scores[place] > -np.inf]


@each_warning_once()
def mine_negatives(source_name: str, **given: Any) -> None:
    """Gives each pair the passages that are nearest its anchor, and are not known to answer it."""
    settings = make_settings(MiningSettings, given)
    if not (settings.input and settings.output):
        raise UserError("give a table of anchors and positives with --input, and a new file with --output.")
    streams.require_new(settings.output)
    rows, corpus, other_cells = _read_rows(settings.input, settings)
    untitled = _read_passages(settings.passages, settings) if settings.passages else {}
    source, lost = checked_source(source_name, settings), LostText()
    measure, candidates = source.required_embedder().similarity, [*passages_in(rows), *corpus, *untitled]
    tokenizer = Tokenizer(source.required_vocabulary(), served_length(source, settings.max_seq_length))
    keys = _token_keys([*(each.anchor for each in rows), *candidates, *untitled.values()], tokenizer)

    passages: list[str] = []
    places: dict[bytes, int] = {}
    titled: dict[bytes, list[int]] = {}
    for text in candidates:
        if places.setdefault(keys[text], len(passages)) == len(passages):
            passages.append(text)
    for text, bare in untitled.items():
        titled.setdefault(keys[bare], []).append(places[keys[text]])
    answers: dict[bytes, set[bytes]] = {}
    for each in rows:
        answers.setdefault(keys[each.anchor], set()).add(keys[each.positive])

    anchors = list(dict.fromkeys(each.anchor for each in rows))
    with contextlib.closing(open_encoder(source, settings, lost)) as model:
        queries, documents = _vectors(model, anchors, "query"), _vectors(model, passages, "document")
    lost.warn("to embed", "Raise --max_seq_length")
    mined = {}
    for anchor, scores in zip(anchors, similarities(queries, documents, measure), strict=True):
        own = {keys[anchor], *answers[keys[anchor]]}
        barred = [places[key] for key in own if key in places] + [x for key in own for x in titled.get(key, ())]
        positives = [places[key] for key in answers[keys[anchor]]]
        mined[anchor] = [passages[place] for place in _nearest(scores, positives, barred, settings)]

    with streams.text_output(settings.output) as write:
        for each in rows:
            negatives: dict[bytes, str] = {}
            for text in (*each.negatives, *mined[each.anchor]):
                if keys[text] not in answers[keys[each.anchor]]:
                    negatives.setdefault(keys[text], text)
            texts = {"anchor": each.anchor, "positive": each.positive, "negatives": [*negatives.values()]}
            write(json_lines([other_cells.get(each.place, {}) | texts]))
    if short := sum(len(mined[each.anchor]) < settings.negatives for each in rows):
        warn(
            f"{short:,} rows got fewer than {settings.negatives} negatives. "
            "Add --passages, or lower --margin or --skip_top."
        )
    say(f"Wrote {len(rows):,} rows to {settings.output}, with negatives from {len(passages):,} passages.")
