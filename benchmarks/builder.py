"""The builder's speed and memory on a corpus joined into one file, and on ten copies of it in one file."""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil


def measure(corpus, vocab_file, output):
    """Seconds, and the peak of the summed resident memory of the builder and its workers."""
    flags = ["--corpus-dir", corpus, "--vocab-file", vocab_file, "--output-dir", output]
    started, peak = time.perf_counter(), 0
    command = [Path(sys.executable).with_name("build_pretraining_dataset"), *flags]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
        time.sleep(0.05)
    if process.returncode:
        sys.exit(f"error: {command} failed")
    return time.perf_counter() - started, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder of .txt files")
    parser.add_argument("vocab_file")
    arguments = parser.parse_args()
    text = b"".join(path.read_bytes() for path in sorted(arguments.corpus.glob("*.txt")))
    print("| Text (MB) | Seconds | MB/s | Peak memory (MB) |\n| --- | --- | --- | --- |")
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "corpus.txt").write_bytes(text * copies)
            seconds, peak = measure(Path(folder, "corpus.txt"), arguments.vocab_file, Path(folder, "records"))
        size = len(text) * copies / 1e6
        print(f"| {size:.1f} | {seconds:.1f} | {size / seconds:.1f} | {peak / 1e6:.0f} |")


if __name__ == "__main__":
    main()
