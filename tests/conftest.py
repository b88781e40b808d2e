import uuid

import pytest
from hypothesis import HealthCheck, settings

from mtf_bert.messages import as_command
from mtf_bert.xla import fingerprint
from tests.support import s3
from tests.support.samples import SHARED, make_corpus, make_vocabulary

settings.register_profile(
    "quick", max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
NO_TELEMETRY |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _with_no_cached_step_after_a_patch(monkeypatch):
    """The cache knows the source files, and not what a test has put in their place."""
    setattr_ = pytest.MonkeyPatch.setattr

    def set_and_build_anew(patch, *arguments, **options):
        setattr_(patch, fingerprint, "STARTED_NS", 0)  # as if the source had been edited
        setattr_(patch, *arguments, **options)

    setattr_(monkeypatch, pytest.MonkeyPatch, "setattr", set_and_build_anew)


@pytest.fixture(scope="session", autouse=True)
def _with_a_cache_of_its_own(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MTF_BERT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _without_a_cloud():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in s3.NO_CLOUD.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session", autouse=True)
def _without_calls_home():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in NO_TELEMETRY.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session", autouse=True)
def _with_a_commands_messages():
    """Most tests call Python and read the messages as a command words them. test_logging.py has Python's own."""
    with as_command():
        yield


@pytest.fixture(scope="session")
def _s3_server(_without_a_cloud, tmp_path_factory):
    with s3.serving(tmp_path_factory.mktemp("s3")):
        yield


@pytest.fixture
def bucket(_s3_server):
    """The URL of a folder on S3 that holds nothing yet."""
    return f"{s3.BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the real data in ../shared/data")
    return SHARED


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    """Settings for a very small pre-training run: 1,013 tokens, 8 heads, no dropout."""
    from mtf_bert.commands.preparation import build_dataset
    from tests.support.samples import write_config

    folder = tmp_path_factory.mktemp("inputs")
    (folder / "corpus.txt").write_text(make_corpus(60))
    (folder / "vocab.txt").write_text(make_vocabulary().to_text())
    build_dataset(
        corpus=folder / "corpus.txt",
        vocab_file=folder / "vocab.txt",
        output_dir=folder / "records",
        max_seq_length=24,
        held_out_fraction=0.2,
    )
    return {
        "input_train_files": str(folder / "records"),
        "bert_config_file": write_config(folder / "config.json"),
        "train_batch_size": 8,
        "num_train_steps": 6,
        "num_warmup_steps": 2,
        "learning_rate": 0.01,
        "log_every_steps": 1,
    }


@pytest.fixture(scope="session")
def one_device(inputs, tmp_path_factory):
    """The run that every other layout and backend must match."""
    import mtf_bert

    return mtf_bert.pretrain(**inputs, output_dir=tmp_path_factory.mktemp("one_device"), save_checkpoints_steps=3)


@pytest.fixture(scope="session")
def all_tasks(tmp_path_factory):
    """Settings that fine-tune one encoder with every kind of head."""
    from tests.support.finetuning import from_nothing, write_all_tasks

    folder = tmp_path_factory.mktemp("all_tasks")
    return from_nothing(folder) | {"tasks": write_all_tasks(folder), "num_train_epochs": 5}


@pytest.fixture(scope="session")
def finetuned(all_tasks, tmp_path_factory):
    import mtf_bert

    return mtf_bert.finetune(**all_tasks, output_dir=tmp_path_factory.mktemp("finetuned"))


@pytest.fixture(scope="session", autouse=True)
def _without_gpus():
    """A GPU in sight would be taken unasked, and rounds its matmuls otherwise."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield
