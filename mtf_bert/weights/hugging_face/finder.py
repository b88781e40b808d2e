"""Finds the files of a Hugging Face model, in a folder or on the hub."""

import contextlib
import functools
import logging

from mtf_bert.messages import UserError, warn
from mtf_bert.storage import files
from mtf_bert.tokenization import pretrained
from mtf_bert.tokenization.pretrained import Finder

WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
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

    def __init__(self, repository: str) -> None:
        import huggingface_hub

        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        self._repository = repository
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
            return huggingface_hub.hf_hub_download(self._repository, name, local_files_only=bool(self._outage))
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

        if _status(cause) == 404 or try_to_load_from_cache(self._repository, name) is not None:
            return name != "config.json"
        # A model that was cached with only its vocab.txt opens quietly when there is no network.
        has_list = not _status(cause) and isinstance(try_to_load_from_cache(self._repository, "vocab.txt"), str)
        has_other = self("tokenizer.json") if name == "vocab.txt" else name == "tokenizer.json" and has_list
        if name in _TOKENIZER_FILES and not has_other:
            warn(f"the hub did not give {self._repository}'s {name}. Check --do_lower_case and --vocab_file.")
        with contextlib.suppress(UserError):
            return name in pretrained.FILES or bool(name == WEIGHTS and self(WEIGHTS_INDEX))
        return False

    def _refusal(self, name: str, error: BaseException) -> UserError:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        return UserError(
            f"{self._repository} is not a local path, and the Hugging Face hub did not give its {name}: {cause}\n"
            "Check the name and the network; a private model needs $HF_TOKEN."
        )
