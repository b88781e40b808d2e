"""The settings of the mesh, its layout and its backend."""

from dataclasses import dataclass, replace

from mtf_bert.config.declare import setting
from mtf_bert.config.effects import Change, FixedIf, Need, given

_TPU = Need("--use_tpu", lambda facts: facts.backend.endswith("tpu"), ("platform",), switches=("use_tpu",))


@dataclass(frozen=True, kw_only=True)
class LayoutSettings:
    mesh_shape: str | None = setting(
        None, "Axes of the mesh, such as all:8 or b:4,m:2. Default: one axis over all devices.", change=Change.LAUNCH
    )
    layout: str | None = setting(
        None,
        "Rules such as num_heads:all, a name from `mtf-bert layouts`, a TOML file, or auto. "
        "Default: data_parallel on one axis, two_dimensional on two.",
        change=Change.LAUNCH,
    )
    precision: str = setting(
        "float32",
        "Of activations; weights stay float32.",
        choices=("float32", "bfloat16", "float16"),
        change=Change.NEXT_STEP_OR_EVAL,
        fixed_if=FixedIf("to or from float16", lambda before, now: "float16" in (before.precision, now.precision)),
    )
    platform: str | None = setting(
        None,
        "Compile one program for all processors, and run it on these devices with PJRT. "
        "Default: gpu, with the extra `gpu` and a GPU in sight; else TensorFlow runs it.",
        choices=("cpu", "gpu", "tpu"),
        change=Change.LAUNCH,
    )
    deterministic: bool = setting(
        False,
        "With --platform gpu: use only kernels that repeat bit for bit, which are slower.",
        change=Change.LAUNCH,
        needs=(given("platform"),),
    )
    xla: bool = setting(
        False, "Compile the whole step with XLA, as --platform and a TPU always do.", change=Change.LAUNCH
    )


@dataclass(frozen=True, kw_only=True)
class MeshSettings(LayoutSettings):
    """Where a model trains. A run folder remembers none of this, nor the layout: any run can go on anywhere."""

    process_count: int | None = setting(
        None,
        "With --platform: how many processes the run has. Given alone, it starts them on this machine. "
        "Default: the launcher's, or 1.",
        at_least=1,
        at_most=4096,
        change=Change.LAUNCH,
    )
    process_index: int | None = setting(
        None, "Which of them this is, from 0. Default: the launcher's.", at_least=0, change=Change.LAUNCH
    )
    coordinator: str | None = setting(
        None, "host:port at which process 0 waits for the others. Default: the launcher's.", change=Change.LAUNCH
    )
    use_tpu: bool = setting(False, "Run on a TPU.", change=Change.LAUNCH)
    tpu_name: str | None = setting(
        None,
        "A Cloud TPU's name, a grpc:// address, or local. Default: $TPU_NAME, or local.",
        change=Change.LAUNCH,
        needs=(_TPU,),
    )
    tpu_zone: str | None = setting(None, "Its zone. Default: this machine's.", change=Change.LAUNCH, needs=(_TPU,))
    gcp_project: str | None = setting(
        None, "Its project. Default: this machine's.", change=Change.LAUNCH, needs=(_TPU,)
    )
    master: str | None = setting(
        None, "grpc:// address of a TPU, in place of its name.", change=Change.LAUNCH, needs=(_TPU,)
    )
    simulate_tpu: bool = setting(False, "Run the TPU's own program on this machine's CPU.", change=Change.LAUNCH)
    tpu_topology: str | None = setting(
        None,
        "The TPU to simulate, such as v3-32 or v4-16. Default: a v3 of the mesh's size.",
        change=Change.LAUNCH,
        needs=(given("simulate_tpu"),),
    )
    iterations_per_loop: int = setting(
        100,
        "Steps that a TPU runs between reports. Other backends report every step.",
        at_least=1,
        change=Change.LAUNCH,
        needs=(replace(_TPU, only_warns=True),),
    )
    retry_seconds: float = setting(
        60.0,
        "How long to retry a lost TPU before exiting with code 75. With --platform, how long the processes wait for "
        "one another, at the start and in a step, which is 300 s unless this is given.",
        at_least=0,
        change=Change.LAUNCH,
        needs=(Need("--platform or a TPU", lambda facts: facts.backend != "local"),),
    )
