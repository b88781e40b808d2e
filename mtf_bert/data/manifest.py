"""A folder of records that the builder wrote, as its manifest describes it."""

from typing import Any

from mtf_bert.data.records import RecordSet, count_indexed
from mtf_bert.data.seen import HELD_OUT, TRAIN, SeenTexts
from mtf_bert.messages import UserError
from mtf_bert.storage import files
from mtf_bert.storage.structured import read_versioned, write_json
from mtf_bert.text.corpus import MANIFEST
from mtf_bert.tokenization.vocabulary import Vocabulary
from mtf_bert.tokenization.vocabulary_files import open_vocabulary

FORMAT = "mtf-bert records"
FORMAT_VERSION = 4


class RecordFolder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.manifest = read_versioned(files.join(path, MANIFEST), FORMAT, FORMAT_VERSION)
        if missing := {"fingerprint", "max_seq_length", "vocabulary", "casing", "parts"} - self.manifest.keys():
            raise UserError(f"the manifest in {path} lacks '{min(missing)}'. Build the records again, in a new folder.")
        self.max_seq_length: int = self.manifest["max_seq_length"]
        self.parts: dict[str, dict[str, Any]] = self.manifest["parts"]

    @classmethod
    def find(cls, path: str) -> "RecordFolder | None":
        return cls(path) if files.exists(files.join(path, MANIFEST)) else None

    @classmethod
    def finish(cls, path: str, **manifest: Any) -> "RecordFolder":
        """Writes the manifest, which comes last: a folder without one is unfinished."""
        write_json(files.join(path, MANIFEST), {"format": FORMAT, "format_version": FORMAT_VERSION, **manifest})
        return cls(path)

    @property
    def is_split_by_content(self) -> bool:
        """False where the held-out part was chosen by position, as it was up to format version 3."""
        return self.manifest.get("split") == "content"

    def digests(self, part: str) -> list[str]:
        """The file with the digests of a part's text, if it has one."""
        name = self.parts.get(part, {}).get("digests")
        return [files.join(self.path, name)] if name else []

    def texts(self) -> SeenTexts:
        return SeenTexts(self.digests(TRAIN), self.digests(HELD_OUT))

    def vocabulary(self) -> Vocabulary:
        if vocabulary := open_vocabulary(self.path, self.manifest):
            return vocabulary
        raise UserError(f"{files.join(self.path, self.manifest['vocabulary'])} is missing. Copy or build it again.")

    def own_names(self) -> set[str]:
        listed = (name for part in self.parts.values() for name in (part["index"], *part["files"]))
        own = [self.manifest["tokenizer"]["file"]] if "tokenizer" in self.manifest else []
        own += [part["digests"] for part in self.parts.values() if "digests" in part]
        return {name for name in (self.manifest["vocabulary"], *own, *listed) if "/" not in name and "\\" not in name}

    def first_damaged(self) -> str | None:
        sizes = {name: size for part in self.parts.values() for name, size in part["files"].items()}
        counts = {part["index"]: part["examples"] for part in self.parts.values()}
        for name in sorted(self.own_names()):
            path = files.join(self.path, name)
            if not files.exists(path) or (name in sizes and files.size(path) != sizes[name]):
                return path
            if name in counts and count_indexed(path) != counts[name]:
                return path
        return None

    def remove(self) -> None:
        for name in (MANIFEST, *self.own_names()):
            files.remove(files.join(self.path, name))
        files.remove_empty_folder(self.path)

    def records(self, part: str) -> RecordSet:
        if damaged := self.first_damaged():
            raise UserError(
                f"{damaged} is missing, or is not the size that its manifest gives. Copy or build it again."
            )
        described = self.parts[part]
        paths = tuple(files.join(self.path, name) for name in described["files"])
        return RecordSet(paths, files.join(self.path, described["index"]), described["examples"])
