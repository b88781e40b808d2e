"""Small data for search. A question and its passage share a topic word."""

import json
import random
from pathlib import Path


def triplets(count, seed=0, topics=12):
    """Texts differ in length, passages repeat, and rows have from no negatives to two."""
    draw = random.Random(seed)

    def passage(topic):
        own = random.Random(topic)
        return " ".join([f"w{100 + topic}", *(f"w{own.randrange(10, 20)}" for _ in range(own.randint(1, 20)))])

    for _ in range(count):
        topic, *others = draw.sample(range(topics), 3)
        words = [f"w{100 + topic}", *(f"w{draw.randrange(20, 30)}" for _ in range(draw.randint(0, 4)))]
        negatives = [passage(each) for each in others[: draw.randint(0, 2)]]
        yield {"anchor": " ".join(words), "positive": passage(topic), "negatives": negatives}


def write_rows(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def write_collection(folder, queries=14, documents=130):
    """Writes a BEIR folder with graded judgements. Returns its queries, documents and judgements, by id."""
    draw = random.Random(0)

    def texts(letter, count):
        return {f"{letter}{n}": " ".join(f"w{x}" for x in draw.sample(range(10, 60), 6)) for n in range(count)}

    asked, corpus = texts("q", queries), texts("d", documents)
    judged = {query: {name: draw.randint(0, 3) for name in draw.sample(sorted(corpus), 20)} for query in asked}
    for name, own in (("queries", asked), ("corpus", corpus)):
        write_rows(f"{folder}/{name}.jsonl", ({"_id": key, "text": text} for key, text in own.items()))
    lines = [f"{query}\t{name}\t{gain}\n" for query, own in judged.items() for name, gain in own.items()]
    Path(folder, "qrels").mkdir()
    Path(folder, "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(lines))
    return asked, corpus, judged
