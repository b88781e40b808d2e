"""How fast pre-training batches come from an S3 server on loopback, and from the local disk.

The server shares this machine's cores, and has none of a real store's delay.
"""

import argparse
import tempfile
import time

import numpy as np

from mtf_bert.data.masking import Masking
from mtf_bert.data.pretraining_batches import own_batches
from mtf_bert.data.records import index_files
from mtf_bert.data.stream import Order
from mtf_bert.data.tfrecord import encode_record
from mtf_bert.storage import files
from tests.support import s3
from tests.support.samples import make_vocabulary

BATCH, WINDOW, WINDOWS = 256, 65536, 3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--rows", type=int, default=2_000_000)
    given = parser.parse_args()
    ids = np.random.default_rng(0).integers(128, 1000, (1000, given.length - 3))
    content = b"".join(encode_record({"token_ids": row, "split": [100]}) for row in ids.tolist()) * (given.rows // 8000)
    options = {"length": given.length, "masking": Masking(make_vocabulary(), given.length // 6), "next_sentence": True}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as store, s3.serving(store):
        names = [f"{number}.tfrecord" for number in range(8)]
        for name in names:
            files.write(f"{folder}/{name}", content)
        local = index_files([f"{folder}/{name}" for name in names], folder)
        s3.upload(folder, s3.BUCKET)
        paths = [path.replace(folder, s3.BUCKET) for path in (local.index_path, *local.paths)]
        for name, records in {"The disk": local, "S3": type(local)(paths[1:], paths[0], local.count)}.items():
            started = time.perf_counter()
            batches = own_batches(records, Order(0, WINDOW), BATCH, 0, **options).take(WINDOWS * WINDOW // BATCH)
            rows = BATCH * sum(1 for _ in batches)
            print(f"{name}: {rows * given.length / (time.perf_counter() - started):,.0f} tokens/s")


if __name__ == "__main__":
    main()
