"""Small coreference data. w1 to w5 are names, w7 is a pronoun for the last name, and each `w8 w9` is someone new."""

import random
from pathlib import Path

from mtf_bert.tasks.coreference.document import Document
from mtf_bert.tasks.coreference.writer import coref_text


def stories(count, seed, singletons=True):
    draw = random.Random(seed)
    for number in range(count):
        sentences, clusters, place, last = [], {}, 0, None
        for _ in range(draw.randint(2, 7)):
            words = []
            for _ in range(draw.randint(1, 2)):
                words += [f"w{draw.randrange(10, 20)}{draw.choice(['', 'x'])}" for _ in range(draw.randint(0, 2))]
                start, chance = place + len(words), draw.random()
                if chance < 0.2:
                    entity, said = start, ["w8", "w9"]
                elif chance < 0.5 and last:
                    entity, said = last, ["w7"]
                else:
                    entity = last = f"w{draw.randint(1, 5)}"
                    said = [last]
                words += said
                clusters.setdefault(entity, []).append((start, start + len(said)))
            sentences.append((*words, "."))
            place += len(words) + 1
        kept = sorted(tuple(each) for each in clusters.values() if singletons or each[1:])
        yield Document(f"story{seed}_{number}", 0, tuple(sentences), tuple(kept))


def write_documents(path, documents):
    """`documents` may be a number of stories."""
    documents = stories(documents, 0) if isinstance(documents, int) else documents
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(coref_text(documents))
    return str(path)


def b_cubed(truth, links):
    """By the project's scorer, where `links` has an earlier mention for each, or itself."""
    from mtf_bert.tasks.coreference.scores import count_document

    def clusters(labels):
        return [[(n, n + 1) for n, label in enumerate(labels) if label == each] for each in set(labels)]

    firsts = []
    for number, link in enumerate(links):
        firsts.append(firsts[link] if link < number else number)
    return count_document(clusters(list(truth)), clusters(firsts))["bcub"].scores()["f1"]
