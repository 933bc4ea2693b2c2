"""Asks the backend for its devices and puts the chosen plan into effect."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from kcv_train.config import Config
from kcv_train.errors import UsageError
from kcv_train.runtime import hardware, machine
from kcv_train.utils import log


@dataclasses.dataclass(frozen=True)
class Devices:
    """A plan, with the TensorFlow strategy or the Keras distribution that carries it out."""

    facts: hardware.Facts
    plan: hardware.Plan
    strategy: tf.distribute.Strategy
    distribution: Any = None

    @contextlib.contextmanager
    def in_effect(self) -> Iterator[None]:
        """Sets the precision and the distribution, and then restores the caller's."""
        policy, distribution = keras.config.dtype_policy(), keras.distribution.distribution()
        keras.config.set_dtype_policy(self.plan.precision)
        keras.distribution.set_distribution(self.distribution)
        try:
            yield
        finally:
            keras.config.set_dtype_policy(policy)
            keras.distribution.set_distribution(distribution)


def prepare(config: Config) -> None:
    """Does what must precede the backend's first use of a device."""
    on_jax = keras.backend.backend() == "jax"
    try:
        if on_jax:
            tf.config.set_visible_devices([], "GPU")  # Else tf.data takes the memory JAX needs.
    except RuntimeError:
        log.warn("TensorFlow already holds the GPU. If memory runs out, restart Python.")
    if config.gpus:
        _choose_gpus(config.gpus, on_jax)
    if config.virtual_devices is None:
        return
    try:
        if on_jax:
            import jax

            if jax.config.jax_num_cpu_devices != config.virtual_devices:
                jax.config.update("jax_platforms", "cpu")
                jax.config.update("jax_num_cpu_devices", config.virtual_devices)
        else:
            cpu = tf.config.list_physical_devices("CPU")[0]
            wanted = [tf.config.LogicalDeviceConfiguration()] * config.virtual_devices
            tf.config.set_visible_devices([], "GPU")
            if tf.config.get_logical_device_configuration(cpu) != wanted:
                tf.config.set_logical_device_configuration(cpu, wanted)
    except RuntimeError:
        raise UsageError(
            "`virtual_devices` cannot change once the backend has started. Restart Python."
        ) from None


def _choose_gpus(gpus: str, on_jax: bool) -> None:
    wanted = [] if gpus == "cpu" else [int(number) for number in gpus.split(",")]
    if on_jax:
        import jax

        jax.config.update("jax_cuda_visible_devices" if wanted else "jax_platforms", gpus)
        if sum(device.platform == "gpu" for device in jax.local_devices()) != len(wanted):
            raise UsageError(
                f"JAX cannot use just these GPUs: {gpus}. Check the numbers with nvidia-smi; "
                "if JAX has already started, restart Python."
            )
        return
    present = tf.config.list_physical_devices("GPU")
    if absent := [number for number in wanted if number >= len(present)]:
        raise UsageError(
            f"There is no GPU {absent[0]}: TensorFlow sees {len(present)}. Leave out the list of "
            "GPUs to use what there is."
        )
    try:
        tf.config.set_visible_devices([present[number] for number in wanted], "GPU")
    except RuntimeError:
        raise UsageError("The GPUs cannot change once TensorFlow has started. Restart.") from None


def find(config: Config, hosts: int) -> Devices:
    """Detects the devices and chooses how to use them."""
    facts = hardware.Facts(
        backend=keras.backend.backend(),
        cpu_bfloat16=machine.cpu_has_bfloat16(),
        attached=None if config.virtual_devices or config.gpus else machine.attached_accelerator(),
        hosts=hosts,
        cores=machine.cores(),
    )
    return (_on_jax if facts.backend == "jax" else _on_tensorflow)(facts, config)


def _on_jax(facts: hardware.Facts, config: Config) -> Devices:
    import jax

    local = [getattr(device, "compute_capability", "") for device in jax.local_devices()]
    cuda = [tuple(map(int, text.split("."))) for text in local if text.replace(".", "").isdigit()]
    facts = dataclasses.replace(
        facts,
        kind=jax.default_backend(),
        count=jax.device_count(),
        capability=min(cuda, default=None),  # type: ignore[arg-type]
    )
    plan = hardware.choose(facts, config)
    distribution = None
    if plan.strategy == "data_parallel":
        distribution = keras.distribution.DataParallel(auto_shard_dataset=False)
    return Devices(facts, plan, tf.distribute.get_strategy(), distribution)


def _on_tensorflow(facts: hardware.Facts, config: Config) -> Devices:
    if config.strategy in (None, "tpu") and (tpu := _connect_to_tpu()):
        facts = dataclasses.replace(facts, kind="tpu", count=tpu.num_replicas_in_sync)
        return Devices(facts, hardware.choose(facts, config), tpu)
    gpus = tf.config.get_visible_devices("GPU")
    details = [tf.config.experimental.get_device_details(gpu) for gpu in gpus]
    logical = tf.config.list_logical_devices("GPU" if gpus else "CPU")
    facts = dataclasses.replace(
        facts,
        kind="gpu" if gpus else "cpu",
        count=len(logical),
        capability=min((d.get("compute_capability", (0, 0)) for d in details), default=None),
    )
    plan = hardware.choose(facts, config)
    if plan.strategy == "single":
        return Devices(facts, plan, tf.distribute.get_strategy())
    reduction = None if gpus else tf.distribute.ReductionToOneDevice()
    return Devices(facts, plan, tf.distribute.MirroredStrategy(logical, reduction))


def _connect_to_tpu() -> tf.distribute.Strategy | None:
    # The resolver asks a cloud metadata server about any name but an explicit "local", so it is
    # made only when TensorFlow has a TPU of its own or the user's environment names one.
    name = "local" if tf.config.list_physical_devices("TPU") else os.environ.get("TPU_NAME")
    if not name or (name == "local" and not tf.config.list_physical_devices("TPU")):
        return None
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=name)
    tf.config.experimental_connect_to_cluster(resolver)
    tf.tpu.experimental.initialize_tpu_system(resolver)
    return tf.distribute.TPUStrategy(resolver)
