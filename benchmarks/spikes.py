"""Pre-training with and without --skip_spikes, on clean text and with bad batches planted in it.

A bad batch stands for a broken file: each of its rows repeats a few random tokens, or is all random tokens.
"""

import argparse
import random
import statistics
import tempfile
from unittest import mock

import mtf_bert
from mtf_bert.compat import tf
from mtf_bert.data.masking import Masking

FIRST_BAD_STEP, FIRST_PLAIN_TOKEN = 50, 300


def planting(bad_steps):
    apply = Masking.apply

    def with_bad_batches(self, ids, mask, seed, step, share):
        if seed:  # evaluations have the seed 0
            key = tf.stack([tf.cast(step, tf.int32), seed])
            noise = tf.random.stateless_uniform(ids.shape, key, FIRST_PLAIN_TOKEN, len(self.vocabulary), tf.int32)
            repeats = tf.broadcast_to(tf.gather(noise[0], tf.range(ids.shape[1]) % 3), ids.shape)
            is_bad = tf.reduce_any(tf.equal(tf.constant(bad_steps, tf.int64), tf.cast(step, tf.int64)))
            ids = tf.where_v2(is_bad, tf.where_v2(tf.equal(step % 2, 0), repeats, noise), ids)
        return apply(self, ids, mask, seed, step, share)

    return mock.patch.object(Masking, "apply", with_bad_batches)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "records", metavar="RECORDS", help="a folder of build_pretraining_dataset, with a held-out part"
    )
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--shares", type=float, nargs="+", default=[0, 0.05], help="of the batches that are bad")
    parser.add_argument("--seed", type=int, default=1, help="1 or more")
    given = parser.parse_args()
    recipe = {"num_train_steps": given.steps, "train_batch_size": 16, "next_sentence": False, "seed": given.seed}
    lines = ["| Bad batches | Skipping | Bad ones skipped | Good ones skipped | Held-out loss | Tokens a second |"]
    lines.append("| --- " * 6 + "|")
    for share in given.shares:
        bad = random.Random(given.seed).sample(range(FIRST_BAD_STEP, given.steps), round(share * given.steps))
        for skips in (False, True):
            with tempfile.TemporaryDirectory() as folder, planting(bad):
                run = mtf_bert.pretrain(
                    input_train_files=given.records, output_dir=folder, skip_spikes=skips, log_every_steps=1, **recipe
                )
            counts = [0, *(line.get("spikes_skipped", 0) for line in run.history)]
            skipped = {step for step in range(given.steps) if counts[step + 1] > counts[step]}
            speed = statistics.median(line["tokens_per_second"] for line in run.history)
            cells = [len(bad), "on" if skips else "off", len(skipped.intersection(bad)), len(skipped.difference(bad))]
            lines.append(f"| {' | '.join(map(str, cells))} | {run.metrics['masked_lm_loss']:.4f} | {speed:,.0f} |")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
