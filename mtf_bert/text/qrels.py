"""Reads a corpus, its queries and their judgements, as BEIR, MS MARCO and TREC lay them out."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from mtf_bert.messages import UserError, quote, warn
from mtf_bert.storage import files
from mtf_bert.text import headerless, trec
from mtf_bert.text.cells import Holds, column_holds, id_in, is_empty, text_in, with_title
from mtf_bert.text.columns import LABEL, PASSAGES, TEXT, TITLE, table_of
from mtf_bert.text.memory import InMemory
from mtf_bert.text.retrieval import DOCUMENT_TEXTS, MOST_NEGATIVES, SearchText, Triplet, score_in
from mtf_bert.text.rows import Wanted
from mtf_bert.text.tables import is_json_table, parse_table, read_content, read_table

_QUERY_TEXTS = ("text", "query", "question")
_QUERY_IDS = ("query_id", "qid", "_id", "id")
_DOCUMENT_IDS = ("corpus_id", "doc_id", "docid", "pid", "passage_id", "_id", "id")
_GAINS = ("score", "relevance", "rel", "label")
_CORPUS, _QUERIES = re.compile(r"corpus|collection|(^|-)docs\."), re.compile("queries|topics")


class _Collection(NamedTuple):
    queries: Mapping[str, str]
    documents: Mapping[str, str]
    gains: Mapping[str, Mapping[str, float]]
    """For each query with a relevant document, the gain of each that was judged."""


def _named(folder: str, pattern: re.Pattern[str]) -> list[str]:
    names = (name for name in files.names_in(folder) if pattern.search(name.lower()) and name[:1] != ".")
    return [name for name in names if not files.is_folder(files.join(folder, name))]


def _folder_of(judged: str) -> str:
    folder = os.path.dirname(judged)
    return (os.path.dirname(folder) if os.path.basename(folder) == "qrels" else folder) or "."


def is_collection(path: str) -> bool:
    """Says whether it is the folder of a collection, or one of its files of judgements."""
    if isinstance(path, InMemory):
        return False
    if files.is_folder(path) or re.search(r"(^|/)qrels/[^/]+$", path):
        return True
    return bool(re.search("qrel|qidpid", os.path.basename(path).lower())) and bool(_named(_folder_of(path), _CORPUS))


def _words_of(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+|\d+", os.path.basename(name).lower())) - {"qrels", "queries", "tsv", "txt", "jsonl"}


def judgement_files(folder: str) -> list[str]:
    inner = files.join(folder, "qrels")
    if files.is_folder(inner):
        return [files.join(inner, name) for name in _named(inner, re.compile(""))]
    return [files.join(folder, name) for name in _named(folder, re.compile("qrel"))]


def judgements_for(folder: str, trains: bool) -> str:
    """Returns a folder's judgements to train on, or else its dev or test ones. A file stands for itself."""
    if isinstance(folder, InMemory) or not files.is_folder(folder):
        return folder
    paths, splits = judgement_files(folder), ("train",) if trains else ("dev", "test")
    for split in splits:
        if (usual := files.join(folder, "qrels", f"{split}.tsv")) in paths:
            return usual
        if found := [path for path in paths if split in _words_of(path)]:
            if len(found) > 1:
                raise UserError(f"{folder} has both {found[0]} and {found[1]}. Give one in place of the folder.")
            return found[0]
    if len(paths) == 1 and _words_of(paths[0]).isdisjoint(("train", "dev", "test")):
        return paths[0]
    choices = " or ".join(files.join(folder, "qrels", f"{split}.tsv") for split in splits)
    raise UserError(
        f"there is no {choices}. A BEIR folder has it, corpus.jsonl and queries.jsonl. To use other judgements, give "
        "their file in place of the folder."
    )


def _file_for(judged: str, pattern: re.Pattern[str], usual: str) -> str:
    """Returns the corpus or the queries beside a file of judgements: of several, the one named most like it."""
    folder = _folder_of(judged)
    names = [name for name in _named(folder, pattern) if "qrel" not in name.lower()]
    if not names:
        raise UserError(f"there is no {files.join(folder, usual)}, which {judged} needs. Put it there.")
    if usual in names:
        return files.join(folder, usual)
    own = _words_of(judged)
    ranks = {name: (len(own & _words_of(name)), -len(_words_of(name))) for name in names}
    best = [name for name in names if ranks[name] == max(ranks.values())]
    if len(best) > 1:
        raise UserError(f"{folder} has both {best[0]} and {best[1]}. Move the one that {judged} does not need.")
    return files.join(folder, best[0])


def _texts_by_id(
    path: str, encoding: str | None, ids: Sequence[str], texts: Sequence[str], role: str
) -> dict[str, str]:
    def is_header(keys: Collection[str]) -> bool:
        return any(each in keys for each in ids) and any(each in keys for each in texts)

    wanted = Wanted("_id", "", ["text"], is_header, headerless.document_columns)
    content = read_content(path, encoding, wanted)
    if isinstance(content, str) and (marked_up := trec.marked_up_rows(content, path)):
        content = table_of(marked_up)
    table = parse_table(content, path, wanted)
    key = table.take(table.first_of(["_id", *ids]) or "_id")
    column = table.take(table.first_of(texts) or "text", role=role)
    if table.has(TITLE):
        table.take(TITLE)
    for other in table.columns:  # only more of a document's text could change the result
        if role == TEXT or column_holds(table.cells_of(other, 1000)) is not Holds.TEXT:
            table.harmless.add(other)
    found: dict[str, str] = {}
    for line, cells in table.rows:
        place = table.place(line)
        if (name := id_in(cells.get(key), key, place)) in found:
            first = next(row.line for row in table.rows if id_in(row.cells.get(key), key, place) == name)
            raise UserError(f"{place} repeats the id {quote(name)} of {table.unit} {first}. Give each text its own.")
        if cells.get(column) is None and is_empty(cells.get(TITLE)):  # real corpora have a few texts that are ""
            raise UserError(f"{place} has no {quote(column)}. Give it one, or remove the row.")
        found[name] = with_title(cells.get(TITLE), text_in(cells.get(column), column, place), place).strip()
    return found


def _gains_of_triples(path: str, encoding: str | None) -> dict[str, dict[str, float]]:
    """Reads MS MARCO's `qidpidtriples`: the ids of a query, its positive and a negative."""
    names = ["qid", "positive_pid", "negative_pid"]

    def names_for(rows: headerless.Sample) -> list[str] | None:
        return names if len(rows[0]) == len(names) else None

    table = read_table(path, encoding, Wanted(names[0], "", names[1:], names_for=names_for))
    keys, found = list(map(table.take, names)), dict[str, dict[str, float]]()
    for line, cells in table.rows:
        query, positive, negative = (id_in(cells.get(key), key, table.place(line)) for key in keys)
        found.setdefault(query, {})[positive] = 1.0
        found[query].setdefault(negative, 0.0)
    return found


def _gains(path: str, encoding: str | None) -> dict[str, dict[str, float]]:
    def is_header(keys: Collection[str]) -> bool:
        return any(each in keys for each in _QUERY_IDS[:2])

    wanted = Wanted("query-id", "", ["corpus-id", "score"], is_header, headerless.judgement_columns)
    content = read_content(path, encoding, wanted)
    if isinstance(content, str) and not is_json_table(content) and not re.search("[,;|]", content):
        content = re.sub(r"(?m)^ +| +$", "", content)
        if "\t" not in content or re.match(r"\S+[ \t]+(0|Q0)[ \t]+\S+[ \t]+\S+$", content, re.M):  # TREC's has spaces
            content = re.sub(r"[ \t]+", "\t", content)
    table = parse_table(content, path, wanted)
    keys = (
        table.take(table.first_of(_QUERY_IDS) or "query-id"),
        table.take(table.first_of(_DOCUMENT_IDS) or "corpus-id"),
    )
    if score := table.first_of(_GAINS):
        score = table.take(score, role=LABEL)
    if table.has("iteration"):
        table.take("iteration")
    found: dict[str, dict[str, float]] = {}
    for line, cells in table.rows:
        place = table.place(line)
        query, document = (id_in(cells.get(key), key, place) for key in keys)
        gain = score_in(cells.get(score), place) if score else 1.0
        if found.setdefault(query, {}).setdefault(document, gain) != gain:
            raise UserError(f"{place} gives {quote(document)} a second score for the query {quote(query)}. Keep one.")
    return {query: gains for query, gains in found.items() if max(gains.values()) > 0}


def _read(judged: str, encoding: str | None) -> _Collection:
    read_gains = _gains_of_triples if "qidpid" in os.path.basename(judged).lower() else _gains
    if not (gains := read_gains(judged, encoding)):
        raise UserError(f"{judged} has no relevant document. Give one a score above 0.")
    asked, corpus = _file_for(judged, _QUERIES, "queries.jsonl"), _file_for(judged, _CORPUS, "corpus.jsonl")
    queries = _texts_by_id(asked, encoding, _QUERY_IDS, _QUERY_TEXTS, TEXT)
    if absent := [each for each in gains if each not in queries]:
        raise UserError(
            f"{judged} has the query {quote(absent[0])}, which {asked} lacks. Use the files of one data set."
        )
    if empty := [each for each in gains if not queries[each]]:
        raise UserError(f"{asked} has no text for the query {quote(empty[0])}. Give it one, or remove its judgements.")
    documents = _texts_by_id(corpus, encoding, _DOCUMENT_IDS, DOCUMENT_TEXTS, PASSAGES)
    relevant = {name for own in gains.values() for name, gain in own.items() if gain > 0}
    if lost := relevant - documents.keys():
        cause = f"{corpus} lacks {len(lost):,} relevant documents, such as {quote(min(lost))}"
        if lost == relevant:
            raise UserError(f"{cause}, and that is all of them. Use the files of one data set.")
        warn(f"{cause}. They count as missed.")
    return _Collection(queries, documents, gains)


def read_collection(path: str, encoding: str | None) -> list[SearchText]:
    """Returns the judged queries and then the documents. Of a folder, it takes the dev or else the test judgements."""
    queries, documents, gains = _read(judgements_for(path, trains=False), encoding)
    relevant = {query: {name: gain for name, gain in own.items() if gain > 0} for query, own in gains.items()}
    return [
        *(SearchText(queries[query], "query", query, own) for query, own in relevant.items()),
        *(SearchText(text, "document", name) for name, text in documents.items()),
    ]


def read_judged_triplets(path: str, encoding: str | None) -> tuple[list[Triplet], list[str]]:
    """Returns a triplet for each relevant document, with those judged 0 as its negatives; and all the documents."""
    queries, documents, gains = _read(judgements_for(path, trains=True), encoding)
    found, cut = [], 0
    for query, own in gains.items():
        texts = [(documents[name], gain) for name, gain in own.items() if documents.get(name)]
        negatives = tuple(text for text, gain in texts if gain <= 0)
        if len(negatives) > MOST_NEGATIVES:
            cut += 1
        found += [Triplet(queries[query], text, negatives[:MOST_NEGATIVES]) for text, gain in texts if gain > 0]
    if cut:
        warn(f"{path} has {cut:,} queries with over {MOST_NEGATIVES} negatives. Only the first so many are used.")
    if not found:
        raise UserError(f"{path} has no relevant document with a text. Check the corpus.")
    return found, [text for text in documents.values() if text]
