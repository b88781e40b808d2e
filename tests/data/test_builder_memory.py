import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.samples import make_corpus, make_vocabulary

BUILD = """
import re
from mtf_bert.commands.preparation import build_dataset
folder = build_dataset(corpus="c.txt", vocab_file="v.txt", output_dir="out", num_processes=1)
print(folder.parts["train"]["tokens"], re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def tokens_and_peak_kilobytes(text, copies):
    with open("c.txt", "w") as file:
        file.writelines([text] * copies)
    done = subprocess.run([sys.executable, "-c", BUILD], capture_output=True, text=True, check=True)
    return map(int, done.stdout.split()[-2:])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("line_end", ["\n", " "], ids=["many documents", "one line"])
def test_ten_times_the_text_in_one_file_takes_no_more_memory(line_end):
    Path("v.txt").write_text(make_vocabulary().to_text())
    text = make_corpus(7000).replace("\n", line_end)  # a megabyte
    (few, small), (many, large) = (tokens_and_peak_kilobytes(text, copies) for copies in (5, 50))
    assert many == 10 * few and large < small + 20_000
