"""The masked-LM loss that token frequencies alone would reach on a folder of records: what a model has to beat."""

import sys

import numpy as np

from mtf_bert.data.manifest import RecordFolder
from mtf_bert.data.tfrecord import read_examples


def main():
    folder = RecordFolder(sys.argv[1])
    for part in folder.parts:
        counts = np.zeros(len(folder.vocabulary()))
        for path in folder.records(part).paths:
            for example in read_examples(path):
                np.add.at(counts, example["token_ids"], 1)
        shares = counts[counts > 0] / counts.sum()
        print(f"{part}: {-(shares * np.log(shares)).sum():.3f} nats over {counts.sum():,.0f} tokens")


if __name__ == "__main__":
    main()
