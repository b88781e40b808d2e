"""Rewrites a graph that holds a replicated TPU computation into plain CPU operations.

Each node of the computation is copied for each replica, and collectives become operations across the copies. All
replicas run in one loop frame, in step, as the cores do.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from mtf_bert.compat import tf

REPLICATED = "_tpu_replicate"
WRITES = frozenset({"AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"})
_PASS_THROUGH = ("Enter", "Identity", "Switch")
_QUEUE_CAPACITY = 4


def node_of(reference: str) -> str:
    return reference.lstrip("^").partition(":")[0]


def data_inputs(node: tf.NodeDef) -> list[str]:
    return [each for each in node.input if not each.startswith("^")]


def _after(references: Iterable[str]) -> list[str]:
    return [f"^{node_of(each)}" for each in references]


def portable_attributes(node: tf.NodeDef) -> dict[str, Any]:
    """Without those about placement and replication."""
    return {name: value for name, value in node.attr.items() if not name.startswith("_")}


def unroll_replicas(graph: tf.GraphDef) -> tf.GraphDef:
    return _Unroller(graph).result


class _Unroller:
    def __init__(self, graph: tf.GraphDef) -> None:
        self._nodes = {node.name: node for node in graph.node}
        self._inside = {n.name for n in graph.node if REPLICATED in n.attr or n.op == "TPUReplicatedInput"}
        metadata = [node for node in graph.node if node.op == "TPUReplicateMetadata"]
        self._replicas = range(metadata[0].attr["num_replicas"].i if metadata else 1)
        self._replica_at = self._replica_of_each_core(metadata[0]) if metadata else {}
        self._accesses: dict[tuple[str, bool], list[tf.NodeDef]] = defaultdict(list)

        self.result = tf.GraphDef(library=graph.library, versions=graph.versions)
        for function in self.result.library.function:
            for node in function.node_def:
                node.device = ""
        for node in graph.node:
            if node.name in self._inside:
                self._copy_for_replicas(node)
            else:
                self._copy_for_host(node)

    def _replica_of_each_core(self, metadata: tf.NodeDef) -> dict[tuple[int, int], int]:
        """By host and ordinal, which is how hosts address infeed and outfeed."""
        coordinates = list(metadata.attr["device_assignment"].list.i)
        if not coordinates:
            return {(0, replica): replica for replica in self._replicas}
        topology = tf.tpu.experimental.Topology(metadata.attr["topology"].s)
        cores = (coordinates[4 * replica : 4 * replica + 4] for replica in self._replicas)
        return {
            (topology.task_ordinal_at_coordinates(core), topology.tpu_device_ordinal_at_coordinates(core)): replica
            for replica, core in enumerate(cores)
        }

    def _add(self, name: str, op: str, inputs: Iterable[str], **attributes: Any) -> str:
        inputs = list(inputs)
        controls = dict.fromkeys(each for each in inputs if each.startswith("^"))
        node = self.result.node.add(
            name=name, op=op, input=[each for each in inputs if each not in controls] + [*controls]
        )
        for key, value in attributes.items():
            node.attr[key].CopyFrom(tf.AttrValue(i=value) if isinstance(value, int) else value)
        return name

    def _constant(self, name: str, value: Any, after: Iterable[str] = ()) -> str:
        tensor = tf.make_tensor_proto(value)
        return self._add(
            name, "Const", _after(after), dtype=tf.AttrValue(type=tensor.dtype), value=tf.AttrValue(tensor=tensor)
        )

    def _in(self, replica: int, reference: str) -> str:
        """What `reference` is called in one replica."""
        name = node_of(reference)
        if name not in self._inside:
            return reference
        replica = 0 if self._nodes[name].op == "LoopCond" else replica  # a frame has one condition
        return reference.replace(name, f"replica_{replica}/{name}", 1)

    def _in_all(self, references: Iterable[str]) -> list[str]:
        return [self._in(replica, each) for each in references for replica in self._replicas]

    def _origin(self, reference: str) -> tf.NodeDef:
        node = self._nodes[node_of(reference)]
        return self._origin(node.input[0]) if node.op in _PASS_THROUGH else node

    def _copy_for_host(self, node: tf.NodeDef) -> None:
        data = data_inputs(node)
        controls = self._in_all(node.input[len(data) :])
        if node.op == "TPUReplicatedOutput":
            types = tf.AttrValue(list={"type": [node.attr["T"].type] * len(self._replicas)})
            self._add(node.name, "IdentityN", self._in_all(data) + controls, T=types)
        elif node.op in ("InfeedEnqueueTuple", "OutfeedDequeueTuple"):
            core = (tf.DeviceSpec.from_string(node.device).task or 0, node.attr["device_ordinal"].i)
            self._use_queue(node, node.name, self._replica_at[core], data + controls)
        elif node.op in ("TPUCompilationResult", "ConfigureDistributedTPU"):
            self._constant(node.name, b"")
        elif node.op == "ShutdownDistributedTPU":
            self._add(node.name, "NoOp", [])
        else:
            self._add(node.name, node.op, data + controls, **portable_attributes(node))

    def _use_queue(self, node: tf.NodeDef, name: str, replica: int, inputs: list[str]) -> None:
        """Both ends find the queue by its shared name. It follows its user's inputs, so as to be in the same frame."""
        types = node.attr["dtypes"]
        shared_name = tf.AttrValue(s=f"{node.op.partition('feed')[0]}feed_{replica}".encode())
        queue = self._add(
            f"{name}/queue",
            "FIFOQueueV2",
            _after(inputs),
            component_types=types,
            shared_name=shared_name,
            capacity=_QUEUE_CAPACITY,
        )
        if "Enqueue" in node.op:
            self._add(name, "QueueEnqueueV2", [queue, *inputs], Tcomponents=types)
        else:
            self._add(name, "QueueDequeueV2", [queue, *inputs], component_types=types)

    def _copy_for_replicas(self, node: tf.NodeDef) -> None:
        touches_variable = node.op in WRITES or node.op == "ReadVariableOp"
        is_shared = touches_variable and self._origin(node.input[0]).op != "TPUReplicatedInput"
        earlier = self._earlier_accesses(node) if touches_variable else []
        for replica in self._replicas[:1] if node.op == "LoopCond" else self._replicas:
            name = self._in(replica, node.name)
            inputs = [self._in(replica, each) for each in node.input]
            inputs += self._in_all(earlier) if is_shared else [self._in(replica, each) for each in earlier]
            if node.op == "TPUReplicatedInput":
                self._add(name, "Identity", [node.input[0 if node.attr["is_packed"].b else replica]], T=node.attr["T"])
            elif node.op == "TPUReplicateMetadata":
                self._add(name, "NoOp", inputs)
            elif node.op in ("InfeedDequeueTuple", "OutfeedEnqueueTuple"):
                self._use_queue(node, name, replica, inputs)
            elif node.op in ("CrossReplicaSum", "AllToAll", "CollectivePermute"):
                self._collective(node, name, replica, inputs[2:])
            elif is_shared and node.op in WRITES and replica > 0:
                # Only replica 0 writes. Were this not to wait for the value, all that leads to it would be pruned.
                self._add(name, "NoOp", _after([self._in(0, node.name), *inputs]))
            else:
                self._add(name, node.op, inputs, **portable_attributes(node))

    def _earlier_accesses(self, node: tf.NodeDef) -> list[str]:
        """A core reads and writes a variable in the order of the program; a CPU graph has to be told."""
        is_in_loop = self._nodes[node_of(node.input[0])].op == "Enter"
        accesses = self._accesses[self._origin(node.input[0]).name, is_in_loop]
        earlier = _after(each.name for each in accesses if each.op in WRITES or node.op in WRITES)
        accesses.append(node)
        return earlier

    def _collective(self, node: tf.NodeDef, name: str, replica: int, controls: list[str]) -> None:
        operand, dtype = node.input[0], node.attr["T"]
        own = self._in(replica, operand)
        table = tf.make_ndarray(self._origin(node.input[1]).attr["value"].tensor).tolist()
        if node.op == "CollectivePermute":
            sources = [self._in(source, operand) for source, target in table if target == replica]
            self._add(name, "Identity" if sources else "ZerosLike", (sources or [own]) + controls, T=dtype)
            return
        group = next(group for group in table if replica in group)
        if node.op == "CrossReplicaSum" and replica == group[0]:
            self._add(name, "AddN", [self._in(each, operand) for each in group] + controls, N=len(group), T=dtype)
        elif node.op == "CrossReplicaSum":
            self._add(name, "Identity", [self._in(group[0], node.name), *controls], T=dtype)
        else:
            split_axis, concat_axis = (
                self._constant(f"{name}/{key}", node.attr[key].i, [own])
                for key in ("split_dimension", "concat_dimension")
            )
            self._add(f"{name}/split", "Split", [split_axis, own], num_split=len(group), T=dtype)
            parts = [f"{self._in(each, node.name)}/split:{group.index(replica)}" for each in group]
            self._add(name, "ConcatV2", [*parts, concat_axis, *controls], N=len(group), T=dtype)
