"""The choice of backend, devices and precision, as tables."""

import json
from unittest import mock

import pytest
import tensorflow as tf

from kcv_train import Config, UsageError
from kcv_train.runtime import cluster, devices, machine
from kcv_train.runtime.hardware import Facts, choose, choose_backend

TF, BF16, F16, F32 = "tensorflow", "mixed_bfloat16", "mixed_float16", "float32"
A100S, T4 = Facts(TF, "gpu", 4, (8, 0)), Facts(TF, "gpu", 1, (7, 5))


@pytest.mark.parametrize(
    ("facts", "settings", "expected"),
    [
        (Facts(TF), {}, ("single", 1, F32, False)),
        (Facts(TF, cpu_bfloat16=True), {}, ("single", 1, BF16, False)),
        (Facts(TF, cpu_bfloat16=True, onednn_off=True), {}, ("single", 1, F32, False)),
        (Facts(TF, count=2), {}, ("mirrored", 2, F32, False)),
        (Facts(TF, "gpu", 1, (6, 1), cpu_bfloat16=True), {}, ("single", 1, F32, True)),
        (T4, {}, ("single", 1, F16, True)),
        (A100S, {}, ("mirrored", 4, BF16, True)),
        (Facts(TF, "tpu", 8), {}, ("tpu", 8, BF16, True)),
        (Facts("jax"), {}, ("single", 1, F32, True)),
        (Facts("jax", "gpu", 2, (7, 0)), {}, ("data_parallel", 2, F16, True)),
        (Facts("jax", "tpu", 16, hosts=2), {}, ("data_parallel", 16, BF16, True)),
        (Facts("jax", "tpu", 8), {"strategy": "single"}, ("single", 1, BF16, True)),
        (A100S, {"strategy": "single", "use_xla": False}, ("single", 1, BF16, False)),
        (A100S, {"use_mixed_precision": False}, ("mirrored", 4, F32, True)),
        (A100S, {"precision": F16}, ("mirrored", 4, F16, True)),
        (A100S, {"sync_batch_norm": True}, ("mirrored", 4, BF16, False)),
        (Facts(TF, "gpu", 1, (8, 0), deterministic=True), {}, ("single", 1, BF16, False)),
        (Facts("jax", "gpu", 1, (8, 0), deterministic=True), {}, ("single", 1, BF16, True)),
        (T4, {"strategy": "mirrored"}, ("mirrored", 1, F16, True)),
        (Facts(TF), {"use_mixed_precision": True, "use_xla": True}, ("single", 1, BF16, True)),
        (Facts(TF, "gpu", 1, (6, 1)), {"use_mixed_precision": True}, ("single", 1, F16, True)),
    ],
)
def test_the_plan(facts, settings, expected):
    plan = choose(facts, Config(**settings))
    assert (plan.strategy, plan.replicas, plan.precision, plan.xla) == expected
    assert plan.precision in plan.summary and f"XLA {'on' if plan.xla else 'off'}" in plan.summary
    assert plan.warning is None and "\n" not in plan.summary


@pytest.mark.parametrize(
    ("facts", "settings", "message"),
    [
        (Facts(TF), {"strategy": "tpu"}, "sees no TPU"),
        (Facts("jax", "tpu", 8), {"use_xla": False}, "nothing but XLA"),
        (A100S, {"sync_batch_norm": True, "use_xla": True}, "cannot compile"),
        (T4, {"deterministic": True, "use_xla": True}, "no deterministic XLA kernel"),
        (Facts("jax", count=2, hosts=2), {"strategy": "single"}, "several hosts"),
    ],
)
def test_what_cannot_be_had_is_refused(facts, settings, message):
    with pytest.raises(UsageError, match=message):
        choose(facts, Config(**settings))


@pytest.mark.parametrize(("attached", "fix"), [("gpu", ".[cuda]"), ("tpu", "--backend jax")])
def test_an_unused_accelerator_gets_a_warning_with_the_fix(attached, fix):
    assert fix in choose(Facts(TF, attached=attached), Config()).warning


@pytest.mark.parametrize(
    ("settings", "loaded", "variable", "attached", "expected"),
    [
        ({}, None, None, None, TF),
        ({}, None, None, "gpu", TF),
        ({}, None, None, "tpu", "jax"),
        ({}, None, TF, "tpu", TF),
        ({}, "jax", TF, None, "jax"),
        ({"backend": "jax"}, None, TF, None, "jax"),
        ({"strategy": "data_parallel"}, None, None, None, "jax"),
        ({"strategy": "tpu"}, None, None, "tpu", TF),
    ],
)
def test_the_backend(settings, loaded, variable, attached, expected):
    assert choose_backend(Config(**settings), loaded, variable, TF, attached) == expected


def test_a_backend_that_cannot_work_is_refused():
    with pytest.raises(UsageError, match="torch backend"):
        choose_backend(Config(), None, "torch", TF, None)
    with pytest.raises(UsageError, match="needs --backend tensorflow"):
        choose_backend(Config(strategy="mirrored", backend="jax"), None, None, TF, None)


def test_the_machine_is_read_from_its_files(tmp_path, monkeypatch):
    def write(name, text=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    for name in ("CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS"):
        monkeypatch.delenv(name, raising=False)
    write("proc/cpuinfo", "flags : avx2 avx512f")
    write("sys/bus/pci/devices/0/vendor", "0x1ae0\n")
    write("sys/bus/pci/devices/0/device", "0x0042\n")  # Google's network card.
    assert (machine.attached_accelerator(tmp_path), machine.cpu_has_bfloat16(tmp_path)) == (None, 0)
    write("proc/cpuinfo", "flags : avx2 avx512_bf16")
    write("dev/nvidia0")
    assert (machine.attached_accelerator(tmp_path), machine.cpu_has_bfloat16(tmp_path)) == (
        "gpu",
        1,
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert machine.attached_accelerator(tmp_path) is None
    write("sys/bus/pci/devices/0/device", "0x0063\n")
    assert machine.attached_accelerator(tmp_path) == "tpu"


@pytest.mark.parametrize(
    ("name", "strategy"), [("", "single"), ("local", "single"), ("pod", "tpu")]
)
def test_a_tpu_is_looked_up_only_when_the_environment_names_one(name, strategy, monkeypatch):
    monkeypatch.setenv("TPU_NAME", name)
    resolver = mock.Mock()
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", resolver)
    monkeypatch.setattr(tf.config, "experimental_connect_to_cluster", mock.Mock())
    monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", mock.Mock())
    monkeypatch.setattr(tf.distribute, "TPUStrategy", lambda _: mock.Mock(num_replicas_in_sync=8))
    assert devices.find(Config(), 1).plan.strategy == strategy
    assert resolver.call_args_list == [mock.call(tpu="pod")] * (strategy == "tpu")


def test_a_tensorflow_without_tpu_kernels_points_to_jax(monkeypatch):
    monkeypatch.setenv("TPU_NAME", "pod")
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", mock.Mock())
    monkeypatch.setattr(tf.config, "experimental_connect_to_cluster", mock.Mock())
    first_op = tf.raw_ops.ConfigureDistributedTPU
    monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", lambda _: first_op())
    with pytest.raises(UsageError, match=r"ConfigureDistributedTPU.*--backend jax"):
        devices.find(Config(), 1)


@pytest.mark.parametrize(
    ("cudnn", "capability", "warned"),
    [
        ("9.29.0.40", (7, 0), True),
        ("9.11.0.98", (6, 0), True),
        ("9.29.0.40", (7, 5), False),
        ("9.10.2.21", (7, 0), False),
        ("9.29.0.40", (0, 0), False),
    ],
)
def test_a_cudnn_too_new_for_the_gpu_gets_the_fix(cudnn, capability, warned, tmp_path, monkeypatch):
    package = tmp_path / f"nvidia_cudnn_cu12-{cudnn}.dist-info"
    package.mkdir()
    (package / "METADATA").write_text(f"Name: nvidia-cudnn-cu12\nVersion: {cudnn}\n")
    monkeypatch.syspath_prepend(tmp_path)
    gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: [gpu])
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda _: None)
    details = {"compute_capability": capability}
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda _: details)
    warning = devices.find(Config(), 1).plan.warning
    assert ('"nvidia-cudnn-cu12<9.11"' in (warning or "")) == warned


KERAS = {
    "KERAS_DISTRIBUTION_JOB_ADDRESSES": "a:1,b:1",
    "KERAS_DISTRIBUTION_NUM_PROCESSES": "2",
    "KERAS_DISTRIBUTION_PROCESS_ID": "1",
}
SLURM = {"SLURM_NTASKS": "4", "SLURM_PROCID": "3", "SLURM_JOB_ID": "2005"}
SAGEMAKER = {"SM_HOSTS": '["algo-2", "algo-1"]', "SM_CURRENT_HOST": "algo-2"}
FLAGS = {"coordinator_address": "c:9", "num_processes": 3, "process_id": 0}


@pytest.mark.parametrize(
    ("settings", "environ", "expected"),
    [
        ({}, {}, None),
        (FLAGS, KERAS, ("c:9", 3, 0)),
        ({}, KERAS, ("a:1", 2, 1)),
        ({"num_processes": 1}, KERAS, None),
        ({}, {**SLURM, "SLURM_STEP_NODELIST": "gpu[07-09,12],cpu1"}, ("gpu07:29576", 4, 3)),
        ({}, {**SLURM, "SLURM_STEP_NODELIST": "r[1,3]n[02-04]"}, ("r1n02:29576", 4, 3)),
        ({}, SLURM, None),
        ({}, SAGEMAKER, ("algo-1:29571", 2, 1)),
        ({}, {"SM_HOSTS": '["algo-1"]'}, None),
    ],
)
def test_the_cluster(settings, environ, expected):
    found = cluster.find(Config(**settings), environ, "jax")
    assert (found and (found.coordinator, found.count, found.index)) == expected


@pytest.mark.parametrize(
    ("settings", "environ", "backend", "message"),
    [
        ({}, SAGEMAKER, TF, "Use --backend jax"),
        ({}, {"TF_CONFIG": json.dumps({"cluster": {"worker": ["a", "b"]}})}, TF, "--backend jax"),
        ({"num_processes": 2}, {}, "jax", "together"),
        ({**FLAGS, "process_id": 3}, {}, "jax", "from 0 to 2"),
        ({**FLAGS, "coordinator_address": "c"}, {}, "jax", "HOST:PORT"),
        ({}, {"SM_HOSTS": "algo-1"}, "jax", "JSON list"),
    ],
)
def test_a_cluster_that_cannot_work_is_refused(settings, environ, backend, message):
    with pytest.raises(UsageError, match=message):
        cluster.find(Config(**settings), environ, backend)


@pytest.mark.parametrize(
    ("visible", "tasks", "place", "gpus"),
    [("0,1,2,3", "1(x2)", 0, (0, 1, 2, 3)), ("0,1,2,3", "2,2", 1, (2, 3)), ("5", "4", 3, (0,))],
)
def test_a_node_s_slurm_tasks_share_its_gpus(visible, tasks, place, gpus):
    environ = {**SLURM, "SLURM_STEP_NODELIST": "a", "SLURM_LOCALID": str(place)}
    environ.update(CUDA_VISIBLE_DEVICES=visible, SLURM_STEP_TASKS_PER_NODE=tasks)
    assert cluster.find(Config(), environ, "jax").gpus == gpus


@pytest.mark.parametrize(
    ("visible", "variables", "gpus"),
    [
        ("4,5,6,7", {"GPUS_PER_TASK": "4"}, (0, 1, 2, 3)),
        ("0,1,2,3", {"GPUS_PER_TASK": "a100:4"}, (0, 1, 2, 3)),
        ("0,1,2,3", {"TRES_PER_TASK": "cpu=8,gres/gpu:h100=4"}, (0, 1, 2, 3)),
        ("0,1,2,3", {"TRES_PER_TASK": "cpu=8"}, (2, 3)),
        ("4,5,6,7", {"GPUS_ON_NODE": "8"}, (0, 1, 2, 3)),
        ("0,1,2,3", {"GPUS_PER_TASK": "2", "GPU_BIND": "none"}, (2, 3)),
        ("0,1,2", {"STEP_TASKS_PER_NODE": "1,3", "NODEID": "1"}, (1,)),
        ("0,1,2,3", {"STEP_TASKS_PER_NODE": "4(x2),2", "NODEID": "2"}, (2, 3)),
    ],
)
def test_a_slurm_task_uses_all_the_gpus_that_it_was_allotted(visible, variables, gpus):
    second_of_two = {"STEP_NODELIST": "a", "LOCALID": "1", "STEP_TASKS_PER_NODE": "2(x2)"}
    environ = {f"SLURM_{name}": value for name, value in (second_of_two | variables).items()}
    environ.update(SLURM, CUDA_VISIBLE_DEVICES=visible)
    assert cluster.find(Config(), environ, "jax").gpus == gpus
    assert cluster.find(Config(gpus="1"), environ, "jax").gpus == (1,)


@pytest.mark.parametrize(
    ("facts", "asked", "expected"),
    [
        (Facts(TF, "gpu", 1, cores=2), None, "device"),
        (Facts(TF, "gpu", 4, cores=32), None, "device"),
        (Facts("jax", "gpu", 4, hosts=2, cores=32), None, "host"),
        (Facts("jax", "tpu", 8, cores=2), None, "host"),
        (Facts(TF), None, "host"),
        (Facts(TF), "device", "device"),
        (Facts(TF, "gpu", 1, cores=2), "host", "host"),
    ],
)
def test_augmentation_moves_to_a_gpu_that_few_cores_feed(facts, asked, expected):
    assert choose(facts, Config(augment_on=asked)).augment_on == expected
