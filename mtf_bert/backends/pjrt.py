"""The PJRT backend: one program for every processor, on CPUs, GPUs or TPUs, in one process or several."""

import contextlib
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from mtf_bert import world
from mtf_bert.backends.backend import Backend
from mtf_bert.compat import tf, tf2
from mtf_bert.config.mesh import LayoutSettings
from mtf_bert.config.target import Target
from mtf_bert.hardware.gpus import pool_share
from mtf_bert.hardware.machines import Machine, accelerator_of_kind, shared_by, this_cpu
from mtf_bert.layout.plan import Plan
from mtf_bert.messages import UserError, say, warn
from mtf_bert.xla import attention_check, cudnn
from mtf_bert.xla.processors import Processors


@dataclass(kw_only=True)
class PjrtBackend(Backend):
    """TensorFlow only writes its programs and reads its input, on the CPU."""

    processors: Processors
    written_for: Target
    deterministic: bool = False
    _checked: set[cudnn.Attention] = field(default_factory=set)

    name = "pjrt"

    def session_config(self) -> tf.ConfigProto:
        config = super().session_config()
        config.device_count["GPU"] = 0
        return config

    def arrange(self) -> None:
        """Lays the mesh over the devices. It comes after `--layout auto` has settled the plan."""
        self.devices = self.processors.arrange(list(self.plan.mesh.values()), self.deterministic)

    def check_attention(self, calls: Iterable[cudnn.Attention]) -> bool:
        """Tries each new form of cuDNN's attention on the devices. After one fault, no program is written with it."""
        for call in calls:
            if (form := attention_check.form_of(call)) in self._checked:
                continue
            if fault := attention_check.disagreement(self.processors, list(self.plan.mesh.values()), call):
                warn(
                    f"cuDNN's fused attention failed its check on this {self.processors.devices.kind}: {fault}.\n"
                    "Using mtf-bert's own attention, which is slower and needs more memory."
                )
                self.written_for = self.written_for._replace(fuses_attention=False)
                return False
            self._checked.add(form)
        return True

    def machine(self) -> Machine:
        """Describes the devices to the planner."""
        processors, size = self.processors, self.plan.size
        if processors.platform != "cpu":
            found = accelerator_of_kind(processors.platform, processors.devices.kind)
            if not found.is_known:
                say(f"The rates of a {found.name} are not known here: plans are rough, and the log has no `mfu`.")
            share = pool_share() if processors.platform == "gpu" else 1  # JAX reports its pool
            return replace(found, memory=(processors.devices.memory or math.inf) / share, devices=size)
        processes = world.current()
        return replace(shared_by(this_cpu(), size // processes.size * processes.count_on_host(0)), devices=size)


def open_pjrt(settings: LayoutSettings, plan_for: Callable[[int], Plan]) -> PjrtBackend:
    """`plan_for` gives the plan for a number of devices. On CPUs there is a device for each processor."""
    platform, processes = settings.platform or "cpu", world.current().size
    if platform == "gpu":
        with contextlib.suppress(RuntimeError):  # too late, if the user's own TensorFlow code has run
            tf2.config.set_visible_devices([], "GPU")
    processors = Processors(platform, plan_for(processes).size // processes)
    count = processors.devices.count
    plan, found = plan_for(count), f"{count} {platform.upper()} device{'s' * (count > 1)}"
    if plan.size > count or (plan.size < count and (processes > 1 or platform == "tpu")):
        raise UserError(
            f"the mesh {plan.mesh_shape} has {plan.size} processors, and there are {found}.\n"
            f"Use a mesh whose sizes multiply to {count}, or leave out --mesh_shape."
        )
    if plan.size < count:
        warn(f"the mesh {plan.mesh_shape} uses only {plan.size} of the {found}.")
    target = Target.of(platform, settings.precision, settings.deterministic)
    return PjrtBackend(plan, [], processors=processors, written_for=target, deterministic=settings.deterministic)
