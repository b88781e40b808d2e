"""Writes the vectors of a file's texts."""

from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np

from mtf_bert.commands import streams
from mtf_bert.commands.inference import checked_source, open_encoder
from mtf_bert.commands.kept_columns import KeptColumns
from mtf_bert.commands.mining import mine_negatives  # noqa: F401
from mtf_bert.config.declare import make_settings
from mtf_bert.config.using import EmbedSettings
from mtf_bert.messages import UserError, each_warning_once, say
from mtf_bert.storage.decoding import STANDARD_INPUT
from mtf_bert.tasks.kind import json_lines
from mtf_bert.text.inputs import DOCUMENTS, InferenceInput, stream_inputs
from mtf_bert.tokenization.tokenizer import LostText


def _write_npy(file: BinaryIO, parts: Iterable[np.ndarray], width: int) -> int:
    """Returns the number of rows. NumPy leaves room in the header for it to grow."""
    header, count = {"descr": "<f4", "fortran_order": False}, 0
    np.lib.format.write_array_header_1_0(file, header | {"shape": (0, width)})
    for part in parts:
        file.write(np.ascontiguousarray(part, "<f4").data)
        count += len(part)
    file.seek(0)
    np.lib.format.write_array_header_1_0(file, header | {"shape": (count, width)})
    return count


@each_warning_once()
def embed(source_name: str, **given: Any) -> None:
    """Writes a vector for each input, in order."""
    settings = make_settings(EmbedSettings, given)
    output, path = settings.output or "", settings.input or STANDARD_INPUT
    streams.require_new(output)
    is_array, kept = output.lower().endswith(".npy"), KeptColumns(settings.keep_columns, path, ["embedding"])
    if is_array and settings.keep_columns:
        raise UserError("a .npy file has no place for --keep_columns. Name an --output that ends in .jsonl.")
    source, lost = checked_source(source_name, settings), LostText()
    width = source.required_embedder().asked_width(settings.dimensions, source.config.d_model)
    source.required_embedder().prompt(settings.prompt, settings.prompt_name)

    def read() -> Iterator[InferenceInput]:
        inputs = stream_inputs(path, settings, settings.encoding, False, DOCUMENTS)
        return (InferenceInput(example.text, kept.of(cells, number)) for number, (example, cells) in enumerate(inputs))

    stream = streams.Stream(read, streams.is_pipe(path))
    with open_encoder(source, settings, lost) as model:
        results = stream.results(
            lambda x: model.start_embedding([text for text, _ in x], settings), "embedding", output
        )
        if is_array:
            with streams.new_file(output) as file:
                count = _write_npy(file, (vectors for _, vectors in results), width)
            say(f"Wrote {count:,} vectors of {width} numbers to {output}")
        else:
            with streams.text_output(output) as write:
                for piece, vectors in results:
                    pairs = zip(piece, vectors, strict=True)
                    write(json_lines(kept.added(each.cells, {"embedding": vector}) for each, vector in pairs))
    lost.warn("to embed", "Raise --max_seq_length")
