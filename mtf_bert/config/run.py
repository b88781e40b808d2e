"""The settings that all training commands share."""

from dataclasses import dataclass

from mtf_bert.config.declare import setting
from mtf_bert.config.effects import IN_SINGLE_PASS, TRAINING, Change, Need, given
from mtf_bert.config.limits import MAX_BATCH_SIZE, MAX_SEQ_LENGTH, MAX_STEPS
from mtf_bert.config.mesh import MeshSettings
from mtf_bert.config.text import PackSettings, TextSettings
from mtf_bert.config.training import EvaluationSettings, OptimizerSettings

_GOES_ON = Need("a launch that trains. To score a step, name its checkpoint in --init_checkpoint", lambda x: x.trains)
_NO_TPU_ESTIMATOR = Need("a backend other than --use_tpu, which has its own profiler", lambda x: "tpu" not in x.backend)
_FORWARD_PASSES = Need(
    "evaluations or predictions",
    lambda x: x.evaluates or x.predicts or x.has_own_task or getattr(x.settings, "cluster_epochs", 0),
    only_warns=True,
)
_TAKES_THAT_STEP = Need(
    "a launch that takes that step", lambda facts: facts.steps is None or facts.settings.profile_step in facts.steps
)


@dataclass(frozen=True, kw_only=True)
class RunSettings(EvaluationSettings, OptimizerSettings, PackSettings, MeshSettings, TextSettings):
    """What all training commands share."""

    output_dir: str | None = setting(
        None, "The run folder; a run there resumes. Default: a new folder here.", is_path=True, change=Change.LAUNCH
    )
    bert_config_file: str | None = setting(
        None,
        "A model config, or a preset such as base. Default: the source's, or starter.",
        change=Change.SAME_MODEL,
        stored=False,
    )
    init_checkpoint: str | None = setting(
        None, "Source of the first weights: a run, a checkpoint, a model folder or a hub name.", change=Change.FIXED
    )
    init_optimizer: bool = setting(
        False,
        "Bring the optimizer's state along from a run in --init_checkpoint.",
        change=Change.FIXED,
        needs=(given("init_checkpoint"), TRAINING),
    )
    resize: bool = setting(
        False,
        "Carry the source's weights over to another vocabulary, or to a greater max_seq_length.",
        change=Change.FIXED,
        needs=(given("init_checkpoint"),),
    )
    vocab_file: str | None = setting(
        None,
        "A vocab.txt or a tokenizer.json. Default: the source's or the records'.",
        is_path=True,
        change=Change.SAME_MODEL,
        stored=False,
    )
    max_seq_length: int | None = setting(
        None,
        "Tokens in an example. Default: the records', or the source's if its task goes on; 384 for question "
        "answering; 256 for reranking; else 128.",
        at_least=5,
        at_most=MAX_SEQ_LENGTH,
        change=Change.NEXT_STEP_OR_EVAL,
    )
    train_batch_size: int = setting(
        32,
        "Examples a step, over the whole mesh.",
        at_least=1,
        at_most=MAX_BATCH_SIZE,
        change=Change.NEXT_STEP_OR_EVAL,
        fixed_if=IN_SINGLE_PASS,
    )
    eval_batch_size: int | None = setting(
        None,
        "Examples an evaluation step. Default: as in a training micro-batch.",
        at_least=1,
        at_most=MAX_BATCH_SIZE,
        change=Change.FREE,
        needs=(_FORWARD_PASSES,),
    )
    num_accumulation_steps: int = setting(
        1,
        "Micro-batches that a step's batch is cut into. It saves memory, and changes no result.",
        at_least=1,
        change=Change.NEXT_STEP_OR_EVAL,
    )
    recompute: bool = setting(
        False,
        "Compute each block again for its gradients, and keep only its input.",
        change=Change.NEXT_STEP,
        needs=(TRAINING,),
    )
    seed: int = setting(
        0,
        "Decides the first weights, the batches, the masks and dropout.",
        at_least=0,
        below=2**31,
        change=Change.NEXT_STEP,
        needs=(TRAINING,),
        fixed_if=IN_SINGLE_PASS,
    )
    log_every_steps: int = setting(
        10, "Steps between lines of metrics.jsonl.", at_least=1, change=Change.NEXT_STEP, needs=(TRAINING,)
    )
    report_to: tuple[str, ...] = setting(
        (),
        "Trackers that get the settings, metrics and scores. Their own environment variables say where. TensorBoard's "
        "files are always written.",
        choices=("mlflow", "wandb", "tensorboard", "none"),
        change=Change.FREE,
        needs=(TRAINING,),
        neutral=("none",),
    )
    save_checkpoints_steps: int = setting(
        1000, "Steps between checkpoints.", at_least=1, change=Change.NEXT_STEP, needs=(TRAINING,)
    )
    save_checkpoints_secs: float | None = setting(
        None, "Also save when this long has passed since the last.", above=0, change=Change.NEXT_STEP, needs=(TRAINING,)
    )
    keep_checkpoint_max: int = setting(
        10, "Newest checkpoints to keep; 0 keeps all.", at_least=0, change=Change.NEXT_STEP, needs=(TRAINING,)
    )
    keep_checkpoint_every_n_hours: float = setting(
        2.0, "Also keep one checkpoint for each such period.", above=0, change=Change.NEXT_STEP, needs=(TRAINING,)
    )
    resume_from_step: int | None = setting(
        None,
        "Go back, once, to this step's checkpoint. Later ones are set aside.",
        at_least=1,
        change=Change.LAUNCH,
        needs=(_GOES_ON,),
    )
    skip_batches: int = setting(
        0,
        "With --resume_from_step: leave out this many batches.",
        at_least=0,
        at_most=MAX_STEPS,
        change=Change.LAUNCH,
        needs=(given("resume_from_step"),),
    )
    profile_step: int | None = setting(
        None,
        "Write a trace of this step, for chrome://tracing or Perfetto.",
        at_least=1,
        change=Change.LAUNCH,
        needs=(_NO_TPU_ESTIMATOR, _TAKES_THAT_STEP),
    )
    verbose_logging: bool = setting(False, "Show TensorFlow's own log.", change=Change.LAUNCH)

    @property
    def evaluation_batch_size(self) -> int:
        return self.eval_batch_size or self.train_batch_size // self.num_accumulation_steps
