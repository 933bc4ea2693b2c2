"""The choice of backend, strategy, precision and XLA, as pure functions of detected facts."""

import dataclasses

from kcv_train.config import Config
from kcv_train.errors import UsageError
from kcv_train.utils.text import plural

_BACKEND_OF = {"mirrored": "tensorflow", "tpu": "tensorflow", "data_parallel": "jax"}
_STRATEGY_NAMES = {"mirrored": "Mirrored", "tpu": "TPUStrategy", "data_parallel": "DataParallel"}
# A core makes a few hundred augmented images a second, and a fast GPU takes a few thousand.
_CORES_THAT_FEED_A_GPU = 16
_XLA_CLAUSE = "; XLA "


@dataclasses.dataclass(frozen=True)
class Facts:
    """What the backend sees, and what the machine has.

    Attributes:
        kind: "tpu", "gpu" or "cpu": the best kind of device that the backend can use.
        count: Devices of that kind, over all hosts.
        capability: CUDA compute capability of the oldest GPU; None if it is unknown.
        attached: "tpu" or "gpu" if the machine has one, whether or not the backend sees it.
        cores: CPU cores that this process may use.
        cudnn: The version of the cuDNN that pip installed, if there is a GPU.
        deterministic: Whether the backend is restricted to deterministic kernels.
        onednn_off: Whether the backend is TensorFlow, and the user has turned its oneDNN off.
    """

    backend: str
    kind: str = "cpu"
    count: int = 1
    capability: tuple[int, int] | None = None
    cpu_bfloat16: bool = False
    attached: str | None = None
    hosts: int = 1
    cores: int = 1
    cudnn: tuple[int, int] | None = None
    deterministic: bool = False
    onednn_off: bool = False


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a run uses. `summary` says so in one line, with the reasons."""

    backend: str
    strategy: str
    replicas: int
    precision: str
    xla: bool
    summary: str
    warning: str | None = None
    augment_on: str = "host"

    @property
    def summary_without_xla(self) -> str:
        """For a user's own `compile()`, which decides about XLA itself."""
        return self.summary.partition(_XLA_CLAUSE)[0]


def choose_backend(
    config: Config, loaded: str | None, variable: str | None, default: str, attached: str | None
) -> str:
    """Returns the Keras backend to use.

    Args:
        loaded: The backend of a Keras that is already imported.
        variable: The value of KERAS_BACKEND.
        default: The backend in Keras's own settings file.
        attached: As in `Facts`.
    """
    needed = _BACKEND_OF.get(config.strategy or "")
    if needed and config.backend not in (None, needed):
        raise UsageError(f"--strategy {config.strategy} needs --backend {needed}.")
    asked = config.backend or needed
    if asked and loaded not in (None, asked):
        raise UsageError(
            f"This run needs the {asked} backend, but Keras is already imported with {loaded}. "
            f"Restart Python and set KERAS_BACKEND={asked} before importing Keras or TensorFlow."
        )
    backend = asked or loaded or variable or ("jax" if attached == "tpu" else default)
    if backend not in ("tensorflow", "jax"):
        raise UsageError(
            f"Keras is set to the {backend} backend. Use --backend tensorflow or --backend jax."
        )
    return backend


def choose(facts: Facts, config: Config) -> Plan:
    """Returns how to train on this hardware. An explicit setting wins or is an error."""
    why_devices = "as asked" if config.strategy else "all that it sees"
    strategy = _strategy(facts, config.strategy), why_devices
    return _plan(facts, config, strategy, _precision(facts, config))


def describe(facts: Facts, strategy: str, precision: str) -> Plan:
    """Returns the plan for a strategy and a precision that the user has put into effect."""
    return _plan(facts, Config(), (strategy, "in effect"), (precision, "in effect"))


def _plan(
    facts: Facts, config: Config, strategy_why: tuple[str, str], precision_why: tuple[str, str]
) -> Plan:
    (strategy, why_devices), (precision, why_precision) = strategy_why, precision_why
    replicas = 1 if strategy == "single" else facts.count
    xla, why_xla = _xla(facts, config, strategy)
    devices = plural(replicas, f"{facts.kind.upper()} device")
    if facts.hosts > 1:
        devices += f" on {facts.hosts} hosts"
    if strategy != "single":
        devices = f"{_STRATEGY_NAMES[strategy]} over {devices}"
    summary = (
        f"{'JAX' if facts.backend == 'jax' else 'TensorFlow'}, {devices} ({why_devices}); "
        f"{precision} ({why_precision}){'; deterministic kernels' if facts.deterministic else ''}"
        f"{_XLA_CLAUSE}{'on' if xla else 'off'} ({why_xla})"
    )
    place = config.augment_on or (_augment_on(facts, replicas) if xla else "host")
    warning = _idle_warning(facts) or _cudnn_warning(facts)
    return Plan(facts.backend, strategy, replicas, precision, xla, summary, warning, place)


def _augment_on(facts: Facts, replicas: int) -> str:
    """Augments on a GPU that has too few CPU cores. A TPU gathers pixels slowly, so never there."""
    few_cores = facts.cores * facts.hosts < _CORES_THAT_FEED_A_GPU * replicas
    return "device" if facts.kind == "gpu" and few_cores else "host"


def _strategy(facts: Facts, asked: str | None) -> str:
    if asked == "single" and facts.hosts > 1:
        raise UsageError("--strategy single cannot span several hosts. Leave it out.")
    if facts.backend == "jax":
        return asked or ("data_parallel" if facts.count > 1 else "single")
    if asked == "tpu" and facts.kind != "tpu":
        raise UsageError(
            "--strategy tpu: TensorFlow sees no TPU, which needs its tensorflow-tpu build. On "
            "Colab, Kaggle or a TPU VM, leave it out and use --backend jax."
        )
    if facts.kind == "tpu":
        return "tpu"
    return asked or ("mirrored" if facts.count > 1 else "single")


def _precision(facts: Facts, config: Config) -> tuple[str, str]:
    capability = facts.capability or (0, 0)
    if facts.kind == "tpu" or (facts.kind == "gpu" and capability >= (8, 0)):
        best = "mixed_bfloat16", f"this {facts.kind.upper()} has bfloat16"
    elif facts.kind == "gpu" and capability >= (7, 0):
        best = "mixed_float16", "tensor cores without bfloat16; the loss is scaled"
    elif facts.kind == "cpu" and facts.cpu_bfloat16 and facts.onednn_off:
        best = "float32", "TF_ENABLE_ONEDNN_OPTS=0 makes bfloat16 very slow"
    elif facts.kind == "cpu" and facts.cpu_bfloat16:
        best = "mixed_bfloat16", "this CPU has bfloat16"
    else:
        best = "float32", f"this {facts.kind.upper()} has no fast 16-bit arithmetic"
    if config.precision:
        return config.precision, "as asked"
    if config.use_mixed_precision is None:
        return best
    if not config.use_mixed_precision:
        return "float32", "as asked"
    if best[0] != "float32":
        return best[0], "as asked"
    slow = "mixed_float16" if facts.kind == "gpu" else "mixed_bfloat16"
    return slow, f"as asked, though {best[1]}"


def _xla(facts: Facts, config: Config, strategy: str) -> tuple[bool, str]:
    if facts.kind == "tpu":
        if config.use_xla is False:
            raise UsageError("A TPU runs nothing but XLA programs. Leave out --use_xla=false.")
        return True, "a TPU needs it"
    if strategy == "mirrored" and config.sync_batch_norm:
        if config.use_xla:
            raise UsageError(
                "Under Mirrored, --sync_batch_norm exchanges statistics inside the forward pass, "
                "which XLA cannot compile. Leave out --use_xla, or use --backend jax."
            )
        return False, "synchronised BatchNorm cannot be compiled"
    if facts.backend == "tensorflow" and config.deterministic and config.use_xla:
        raise UsageError(
            "TensorFlow has no deterministic XLA kernel for some gradients, such as max pooling's. "
            "Leave out --use_xla or --deterministic, or use --backend jax."
        )
    if config.use_xla is not None:
        return config.use_xla, "as asked"
    if facts.backend == "jax":
        return True, "JAX compiles with it"
    if facts.deterministic:
        return False, "it lacks some deterministic kernels"
    return (True, "faster on a GPU") if facts.kind == "gpu" else (False, "slower on a CPU")


def _cudnn_warning(facts: Facts) -> str | None:
    if not (facts.cudnn and facts.capability and (0, 0) < facts.capability < (7, 5)):
        return None
    if facts.cudnn < (9, 11):
        return None
    return (
        "cuDNN {}.{} does not support GPUs of compute capability {}.{}, so the first convolution "
        'may fail or crash. Run: pip install "nvidia-cudnn-cu12<9.11"'
    ).format(*facts.cudnn, *facts.capability)


def _idle_warning(facts: Facts) -> str | None:
    if facts.attached in (None, facts.kind):
        return None
    if facts.attached == "tpu":
        fix = 'pip install ".[tpu]" in the checkout, and use --backend jax'
    else:
        fix = 'pip install ".[cuda]" in the checkout, and check the driver with nvidia-smi'
    return (
        f"This machine has a {str(facts.attached).upper()} that {facts.backend} does not see, "
        f"so training runs on the {facts.kind.upper()}. To use it: {fix}."
    )
