"""The weights that a new run starts from."""

from mtf_bert.config.bert import BertConfig
from mtf_bert.config.run import RunSettings
from mtf_bert.messages import UserError
from mtf_bert.storage import files
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.weights.finding import open_source, with_vocabulary
from mtf_bert.weights.source import Source
from mtf_bert.weights.tensorflow_formats import run_source


def _with_optimizer_state(source: Source, optimizer: str) -> Source:
    folder = RunFolder(source.name.rpartition("/")[0])
    described = folder.description() if files.exists(f"{source.name}.index") else None
    if described is None:
        raise UserError(f"--init_optimizer needs a run of mtf-bert, and {source.name} is none. Leave the flag out.")
    theirs = described["settings"]["optimizer"]
    if (theirs == "adafactor") != (optimizer == "adafactor"):
        raise UserError(f"--init_optimizer: {source.name} has the state of {theirs}. Use that --optimizer.")
    return run_source(folder, source.name, with_state=True)


def first_source(settings: RunSettings, config: BertConfig | None) -> Source | None:
    if not settings.init_checkpoint:
        if settings.init_optimizer:
            raise UserError("--init_optimizer needs --init_checkpoint, the run whose optimizer state to bring along.")
        return None
    source = open_source(settings.init_checkpoint, config)
    if settings.init_optimizer:
        source = _with_optimizer_state(source, settings.optimizer)
    return with_vocabulary(source, None, settings.do_lower_case, settings.strip_accents)
