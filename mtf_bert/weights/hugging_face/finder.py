"""Finds the files of a Hugging Face model, in a folder or on the hub."""

import contextlib
import functools
import logging
from pathlib import PurePath

from mtf_bert.messages import UserError, warn
from mtf_bert.storage import files
from mtf_bert.tokenization import pretrained
from mtf_bert.tokenization.pretrained import Finder

WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
_CONVERTER = "SFconvertbot"
_TOKENIZER_FILES = ("tokenizer_config.json", "vocab.txt", "tokenizer.json")


def in_folder(folder: str) -> Finder:
    """A remote folder's files are downloaded as they are asked for."""

    @functools.cache
    def find(name: str) -> str | None:
        path = files.join(folder, name)
        return files.local_copy(path) if files.exists(path) and not files.is_folder(path) else None

    return find


def below(find: Finder, folder: str) -> Finder:
    """Finds the files of one of a model's folders, or of the model's own if that is empty."""
    return (lambda name: find(f"{folder}/{name}")) if folder else find


def _status(error: BaseException) -> int | None:
    """None if the hub gave no answer."""
    return getattr(getattr(error, "response", None), "status_code", None)


class Hub:
    """A `Finder` that tells a file that the model lacks from one that could not be fetched."""

    def __init__(self, name: str) -> None:
        """`name` is a repository's, and may end in @ and a branch, a tag or a commit."""
        import huggingface_hub

        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        repository, _, revision = name.partition("@")
        self._name, self._repository, self._revision = name, repository, revision or None
        self.commit: str | None = None
        """The commit of its first file. The others come from there too, whatever is pushed meanwhile."""
        self._outage: BaseException | None = None
        # Without a network, each download retries for 23 seconds, and a mistyped folder looks like a hub name.
        try:
            huggingface_hub.get_session().head(huggingface_hub.hf_hub_url(repository, "config.json"), timeout=10)
        except Exception as error:  # its HTTP library, and so the errors that it raises, change between versions
            is_slow = "Timeout" in type(error).__name__  # worth the retries
            self._outage = None if _status(error) or is_slow else error

    def __call__(self, name: str) -> str | None:
        import huggingface_hub.errors

        try:
            path = huggingface_hub.hf_hub_download(
                self._repository, name, revision=self.commit or self._revision, local_files_only=bool(self._outage)
            )
            self.commit = PurePath(path).parents[name.count("/")].name  # the cache has a folder for each commit
            return path
        except huggingface_hub.errors.LocalEntryNotFoundError as error:
            cause = self._outage or error.__cause__ or error
            self._outage = None if _status(cause) else cause
            if not self._can_do_without(name, cause):
                raise self._refusal(name, cause) from None
        except huggingface_hub.errors.EntryNotFoundError:
            pass
        except Exception as error:
            raise self._refusal(name, error) from None
        return None

    def _can_do_without(self, name: str, cause: BaseException) -> bool:
        """The hub did not give the file and the cache has no copy, which does not show that the model lacks it."""
        from huggingface_hub import try_to_load_from_cache

        cached = functools.partial(try_to_load_from_cache, self._repository, revision=self.commit or self._revision)
        if _status(cause) == 404 or cached(name) is not None:
            return name != "config.json"
        # A model that was cached with only its vocab.txt opens quietly when there is no network.
        has_list = not _status(cause) and isinstance(cached("vocab.txt"), str)
        has_other = self("tokenizer.json") if name == "vocab.txt" else name == "tokenizer.json" and has_list
        if name in _TOKENIZER_FILES and not has_other:
            warn(f"the hub did not give {self._name}'s {name}. Check --do_lower_case and --vocab_file.")
        with contextlib.suppress(UserError):
            return name in pretrained.FILES or bool(name == WEIGHTS and self(WEIGHTS_INDEX))
        return False

    def has_only(self, name: str, other: str) -> bool:
        """Says whether it gives the one file, and not the `other`."""
        with contextlib.suppress(UserError):
            if self(other):
                return False
        with contextlib.suppress(UserError):
            return bool(self(name))
        return False

    def converted(self) -> "Hub | None":
        """Returns the pull request in which the hub's own bot converted this commit's weights to safetensors."""
        import huggingface_hub

        if self._outage:
            return None
        api = huggingface_hub.HfApi()
        with contextlib.suppress(Exception):  # a mirror may have no discussions, and PyTorch's loader is still left
            for each in api.get_repo_discussions(self._repository, author=_CONVERTER, discussion_type="pull_request"):
                if each.author == _CONVERTER and each.git_reference:
                    _, parent, *_ = api.list_repo_commits(self._repository, revision=each.git_reference)
                    if parent.commit_id == self.commit:
                        return Hub(f"{self._repository}@{each.git_reference}")
        return None

    def _refusal(self, name: str, error: BaseException) -> UserError:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        return UserError(
            f"{self._name} is not a local path, and the Hugging Face hub did not give its {name}: {cause}\n"
            "Check the name and the network; a private model needs $HF_TOKEN."
        )
