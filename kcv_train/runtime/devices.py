"""Asks the backend for its devices and puts the chosen plan into effect."""

import collections
import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator
from typing import Any

import keras

from kcv_train.config import Config
from kcv_train.errors import UsageError, first_sentence
from kcv_train.runtime import compilation_cache, determinism, hardware, machine
from kcv_train.utils import log


@dataclasses.dataclass(frozen=True)
class Devices:
    """A plan, with the TensorFlow strategy or the Keras distribution that carries it out.

    Attributes:
        strategy: A `tf.distribute.Strategy`; None on JAX without TensorFlow.
        cache_compilations: Whether JAX's compiled programs are kept on disk.
    """

    facts: hardware.Facts
    plan: hardware.Plan
    strategy: Any
    distribution: Any = None
    cache_compilations: bool = True

    @contextlib.contextmanager
    def in_effect(self) -> Iterator[None]:
        """Sets the precision, the distribution and the cache, and then restores the caller's."""
        with contextlib.ExitStack() as stack:
            stack.callback(keras.config.set_dtype_policy, keras.config.dtype_policy())
            stack.callback(keras.distribution.set_distribution, keras.distribution.distribution())
            keras.config.set_dtype_policy(self.plan.precision)
            keras.distribution.set_distribution(self.distribution)
            if self.plan.backend == "jax":
                cache = compilation_cache.in_effect(self.cache_compilations, self.facts.hosts)
                stack.enter_context(cache)
            yield

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """Returns the context in which to make variables: the TensorFlow strategy's scope."""
        if self.plan.backend == "jax" or self.plan.strategy == "single":
            return contextlib.nullcontext()
        return self.strategy.scope()


def prepare(config: Config) -> None:
    """Does what must precede the backend's first use of a device, and does not start it."""
    try:
        (_prepare_jax if keras.backend.backend() == "jax" else _prepare_tensorflow)(config)
    except RuntimeError:
        name = "virtual_devices" if config.virtual_devices else "gpus"
        raise UsageError(
            f"`{name}` cannot change once the backend has started. Restart Python."
        ) from None


def _prepare_jax(config: Config) -> None:
    import jax

    if machine.is_installed("tensorflow"):
        import tensorflow as tf

        try:
            tf.config.set_visible_devices([], "GPU")  # Else tf.data takes the memory JAX needs.
        except RuntimeError:
            log.warn("TensorFlow already holds the GPU. If memory runs out, restart Python.")
    if config.virtual_devices and jax.config.jax_num_cpu_devices != config.virtual_devices:
        jax.config.update("jax_num_cpu_devices", config.virtual_devices)
    if config.virtual_devices or config.gpus == "cpu":
        jax.config.update("jax_platforms", "cpu")
    elif config.gpus:
        jax.config.update("jax_cuda_visible_devices", config.gpus)


def _prepare_tensorflow(config: Config) -> None:
    import tensorflow as tf

    if config.gpus or config.virtual_devices:
        present, wanted = tf.config.list_physical_devices("GPU"), _gpu_numbers(config)
        if absent := [number for number in wanted if number >= len(present)]:
            raise UsageError(
                f"There is no GPU {absent[0]}: TensorFlow sees {len(present)}. Leave out the list "
                "of GPUs to use what there is."
            )
        tf.config.set_visible_devices([present[number] for number in wanted], "GPU")
    if config.virtual_devices:
        cpu = tf.config.list_physical_devices("CPU")[0]
        parts = [tf.config.LogicalDeviceConfiguration()] * config.virtual_devices
        if tf.config.get_logical_device_configuration(cpu) != parts:
            tf.config.set_logical_device_configuration(cpu, parts)


def _gpu_numbers(config: Config) -> list[int]:
    return [int(number) for number in (config.gpus or "").split(",") if number.isdecimal()]


def find(config: Config, hosts: int) -> Devices:
    """Detects the devices and chooses how to use them."""
    facts = _detect(hosts)
    if not (config.virtual_devices or config.gpus):
        facts = dataclasses.replace(facts, attached=machine.attached_accelerator())
    found = (_on_jax if facts.backend == "jax" else _on_tensorflow)(facts, config)
    return dataclasses.replace(found, cache_compilations=config.compilation_cache)


def in_use() -> Devices:
    """Describes the strategy or distribution and the precision that the user has in effect."""
    facts, name, distribution = _detect(hosts=1), "single", None
    if facts.backend == "tensorflow":
        if scoped := _scoped_strategy(facts):
            name, facts = scoped
    elif distribution := keras.distribution.distribution():
        if not isinstance(distribution, keras.distribution.DataParallel):
            raise UsageError(
                f"kcv_train splits batches, not models, so {type(distribution).__name__} cannot "
                "be used. Set a keras.distribution.DataParallel, or use auto_distribute()."
            )
        mesh = distribution.device_mesh.backend_mesh
        hosts = len({device.process_index for device in mesh.devices.flat})
        name, facts = "data_parallel", dataclasses.replace(facts, count=mesh.size, hosts=hosts)
    plan = hardware.describe(facts, name, keras.config.dtype_policy().name)
    return Devices(facts, plan, _current_strategy(), distribution)


def _current_strategy() -> Any:
    tensorflow = sys.modules.get("tensorflow")
    return tensorflow.distribute.get_strategy() if tensorflow else None


def _detect(hosts: int) -> hardware.Facts:
    backend = keras.backend.backend()
    kind, count, capabilities = (_jax_devices if backend == "jax" else _tensorflow_devices)()
    onednn_off = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "").lower() in ("0", "false")
    return hardware.Facts(
        backend=backend,
        kind=kind,
        count=count,
        capability=min(capabilities, default=None),
        cpu_bfloat16=machine.cpu_has_bfloat16(),
        onednn_off=onednn_off and backend == "tensorflow",
        hosts=hosts,
        cores=machine.cores(),
        cudnn=machine.cudnn_version() if kind == "gpu" else None,
        deterministic=determinism.is_on(backend),
    )


def _jax_devices() -> tuple[str, int, list[Any]]:
    """Returns their kind, their number over all hosts, and the local GPUs' compute capabilities."""
    import jax

    local = [getattr(device, "compute_capability", "") for device in jax.local_devices()]
    cuda = [tuple(map(int, text.split("."))) for text in local if text.replace(".", "").isdigit()]
    return jax.default_backend(), jax.device_count(), cuda


def _tensorflow_devices() -> tuple[str, int, list[Any]]:
    import tensorflow as tf

    gpus = tf.config.get_visible_devices("GPU")
    details = [tf.config.experimental.get_device_details(gpu) for gpu in gpus]
    # Listing logical devices would start TensorFlow, which must connect to a TPU before that.
    physical = gpus or tf.config.list_physical_devices("CPU")[:1]
    parts = map(tf.config.get_logical_device_configuration, physical)
    count = sum(len(part) if part else 1 for part in parts)
    return "gpu" if gpus else "cpu", count, [d.get("compute_capability", (0, 0)) for d in details]


def _on_jax(facts: hardware.Facts, config: Config) -> Devices:
    import jax

    local_gpus = jax.local_device_count() if facts.kind == "gpu" else 0
    if (config.gpus or config.virtual_devices) and local_gpus != len(_gpu_numbers(config)):
        raise UsageError(
            f"JAX cannot use just these GPUs: {config.gpus or 'none'}. Check the numbers with "
            "nvidia-smi; if JAX has already started, restart Python."
        )
    per_host = set(collections.Counter(device.process_index for device in jax.devices()).values())
    if len(per_host) > 1:
        raise UsageError(
            f"The hosts have from {min(per_host)} to {max(per_host)} devices, but each takes an "
            "equal part of a batch. Even them out with --gpus, or with SLURM's --ntasks-per-node."
        )
    plan = hardware.choose(facts, config)
    distribution = None
    if plan.strategy == "data_parallel":
        distribution = keras.distribution.DataParallel(auto_shard_dataset=False)
    return Devices(facts, plan, _current_strategy(), distribution)


def _on_tensorflow(facts: hardware.Facts, config: Config) -> Devices:
    import tensorflow as tf

    # TensorFlow cannot enter one strategy's scope inside another's, so the open one is kept.
    if config.strategy != "single" and (scoped := _scoped_strategy(facts)):
        name, facts = scoped
        plan = hardware.choose(facts, config.replace(strategy=config.strategy or name))
        return Devices(facts, plan, _current_strategy())
    if config.strategy in (None, "tpu") and (tpu := _connect_to_tpu()):
        facts = dataclasses.replace(facts, kind="tpu", count=tpu.num_replicas_in_sync)
        return Devices(facts, hardware.choose(facts, config), tpu)
    plan = hardware.choose(facts, config)
    if plan.strategy == "single":
        return Devices(facts, plan, _current_strategy())
    logical = tf.config.list_logical_devices(facts.kind.upper())
    reduction = None if facts.kind == "gpu" else tf.distribute.ReductionToOneDevice()
    return Devices(facts, plan, tf.distribute.MirroredStrategy(logical, reduction))


def _scoped_strategy(facts: hardware.Facts) -> tuple[str, hardware.Facts] | None:
    """Returns our name for the strategy whose scope is open, and the facts of its devices."""
    import tensorflow as tf

    if not tf.distribute.has_strategy():
        return None
    strategy = tf.distribute.get_strategy()
    if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        raise UsageError(
            "TensorFlow's multi-worker strategy crashes in Keras 3. Use the JAX backend for "
            "several hosts."
        )
    first = tf.DeviceSpec.from_string(strategy.extended.worker_devices[0])
    kind = "tpu" if isinstance(strategy, tf.distribute.TPUStrategy) else first.device_type.lower()
    facts = dataclasses.replace(facts, kind=kind, count=strategy.num_replicas_in_sync)
    return "tpu" if kind == "tpu" else "mirrored", facts


def _connect_to_tpu() -> Any:
    import tensorflow as tf

    # The resolver asks a cloud metadata server about any name but an explicit "local", so it is
    # made only when TensorFlow has a TPU of its own or the user's environment names one.
    name = "local" if tf.config.list_physical_devices("TPU") else os.environ.get("TPU_NAME")
    if not name or (name == "local" and not tf.config.list_physical_devices("TPU")):
        return None
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=name)
    try:
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
    except tf.errors.OpError as error:
        raise UsageError(
            f"TensorFlow cannot start the TPU {name!r} ({first_sentence(error)[:200]}). Only its "
            "tensorflow-tpu build has TPU kernels. Use --backend jax."
        ) from error
    return tf.distribute.TPUStrategy(resolver)
