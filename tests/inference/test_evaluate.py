"""`evaluate`, on a real run and on models from elsewhere."""

import contextlib
import csv
import dataclasses
import json
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from scipy import special
from support import images as pictures
from support.source_files import put, write_folders

import kcv_train
from kcv_train import UsageError
from kcv_train.cli import main
from kcv_train.inference import classifier, classifier_loading, eval_data, metrics, scoring
from kcv_train.inference.outputs import Predictions
from kcv_train.models.surgery import precision
from kcv_train.training.workloads.classification.class_objective import ClassificationObjective


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def run(home):
    """It holds out part of a folder, named by a path that is wrong from where the tests run."""
    pictures.folders(home / "photos", count=50)
    with contextlib.chdir(home):
        return kcv_train.train(
            data="photos",
            model_name="SmallNet",
            model_kwargs={"width": 4},
            image_size=16,
            eval_crop=0.9,
            epochs=2,
            batch_size=8,
            validation_fraction=0.5,
            precision="float32",
            randaugment_rounds=0,
            cutmix_alpha=0,
            batch_norm_batches=0,
            report=False,
            run_dir=home / "runs/first",
        )


@pytest.fixture(scope="module")
def loaded(run):
    return classifier_loading.load(run.dir)


def test_a_runs_own_validation_data_gives_what_training_logged(run, home, capsys):
    assert main.run(["evaluate", run.dir, "--json", "--batch_size", "7"]) == 0
    out, err = capsys.readouterr()
    found, logged = json.loads(out), run.results["best"]
    assert found["top1"] == pytest.approx(logged["val_accuracy"], abs=1e-6)
    assert found["loss"] == pytest.approx(logged["val_loss"], abs=1e-5)
    assert found["loss_definition"] == "cross-entropy with label smoothing 0.1"
    assert found["examples"] == len(run.predictions.labels) == np.sum(found["confusion"])
    assert found["temperature"] == run.results["temperature"] != 1
    assert found["calibrated_cross_entropy"] < found["cross_entropy"]
    assert (found["temperature_fitted_here"], found["training_images"]) == (True, 0)
    assert f"the part of {home}/photos that training held out" in err
    assert "Warning" not in err
    assert "logged" not in err


@pytest.mark.parametrize(("classes", "shown"), [(5, False), (6, True)])
def test_top_five_is_shown_only_for_more_than_five_classes(classes, shown):
    layers = keras.layers
    model = keras.Sequential([keras.Input((4, 4, 3)), layers.Flatten(), layers.Dense(classes)])
    result = kcv_train.evaluate(model, (np.zeros((classes, 4, 4, 3), np.uint8), np.arange(classes)))
    assert ("Top-5" in str(result), "top5" in repr(result)) == (shown, shown)
    assert result.top5 == result.json()["top5"] == 5 / classes


def test_training_images_are_never_scored_silently(run, home, tmp_path, capsys):
    pictures.folders(tmp_path, count=2, seed=500)
    shutil.copytree(home / "photos/red", tmp_path / "red/copies")
    result = kcv_train.evaluate(run, tmp_path)
    held = int((run.predictions.labels == run.class_names.index("red")).sum())
    assert (result.split, result.examples, result.training_images) == ("all", 56, 50 - held)
    assert f"trained on {50 - held} of these images" in capsys.readouterr().err
    assert f"trained on {50 - held} of them" in str(result)
    assert "optimistic, since these include images that it was fitted on" in str(result)


def test_the_held_out_part_is_found_by_path_and_by_content(run, loaded, home, tmp_path):
    moved = shutil.copytree(home / "photos", tmp_path / "moved")
    for data in (None, home / "photos", moved):
        chosen = eval_data.select(loaded, data, None)
        assert chosen.split.records.tolist() == run.predictions.records.tolist()
        assert "held out" in chosen.about
        train = eval_data.select(loaded, data, "train")
        assert sorted([*train.split.records, *chosen.split.records]) == list(range(150))
        assert eval_data.seen(loaded, train) == {"train": len(train.split), "validation": 0}
        assert len(eval_data.select(loaded, data, "all").split) == 150
    fresh = eval_data.select(loaded, pictures.folders(tmp_path / "new", seed=500), None)
    assert eval_data.seen(loaded, fresh) == {"train": 0, "validation": 0}
    with pytest.raises(UsageError, match="no 'test' split"):
        eval_data.select(loaded, None, "test")


def test_data_that_has_changed_or_gone_is_mentioned(run, home, tmp_path, capsys):
    copy = classifier_loading.load(shutil.copytree(run.dir, tmp_path / "run"))
    assert len(eval_data.open_split(copy)) == len(
        run.predictions.records
    )  # From where training began.
    folder, record = copy.run
    record = dataclasses.replace(record, started_in=str(tmp_path / "gone"))
    copy = dataclasses.replace(copy, run=(folder, record))
    with pytest.raises(UsageError, match=r"with --data.*photos does not exist"):
        eval_data.open_split(copy)
    shutil.rmtree(shutil.copytree(home / "photos", tmp_path / "photos") / "blue")
    assert set(eval_data.open_split(copy).labels) == {1, 2}
    assert "have changed" in capsys.readouterr().err


def test_a_run_may_be_remote_unfinished_or_damaged(run, capsys):
    tf.io.gfile.makedirs(folder := "ram://inference/run")
    tf.io.gfile.copy(f"{run.dir}/config.json", f"{folder}/config.json")
    with pytest.raises(UsageError, match="no model yet"):
        classifier_loading.load(folder)
    for name in ("best.keras", "last.keras"):
        tf.io.gfile.copy(f"{run.dir}/{name}", f"{folder}/{name}")
    assert classifier_loading.load(folder).run[1].class_names == run.class_names
    assert "has not finished" in capsys.readouterr().err
    tf.io.write_file(f"{folder}/best.keras", b"PK cut off")
    assert classifier_loading.load(folder).metadata["metrics"]["epoch"] == len(run.history["epoch"])
    assert "last.keras is used" in capsys.readouterr().err
    with pytest.raises(UsageError, match="damaged"):
        classifier_loading.load(f"{folder}/best.keras")


def test_mistakes_get_a_short_error(run, home, tmp_path, capsys):
    lone = shutil.copy(f"{run.dir}/best.keras", tmp_path)
    for arguments, message in [
        ([f"{run.dir}s"], "Did you mean first"),
        ([f"{home}/runs"], f"Did you mean {run.dir}"),
        ([f"{run.dir}/metrics.csv"], "not a .keras model"),
        ([lone], "Give --data"),
        ([run.dir, "--batch_size", "0"], "`batch_size` must be"),
        ([run.dir, "--image_size", "32"], "cannot take 32x32"),
        ([run.dir, "--class_names", "a,b"], "has 3 classes"),
    ]:
        assert main.run(["evaluate", *arguments]) == 2
        assert message in capsys.readouterr().err
    with pytest.raises(UsageError, match="Did you mean image_size"):
        kcv_train.evaluate(run, img_size=3)


def test_a_runs_model_is_known_without_its_folder(run, home, monkeypatch, capsys):
    path = home / "photos/red/000.png"
    wanted = kcv_train.predict(run.dir, path)
    assert kcv_train.predict(run, path) == wanted and wanted[0].novelty is not None
    monkeypatch.setattr(classifier_loading.locate, "locate", None)
    for same in (run, run.model, run.dir):
        assert kcv_train.predict(same, path) == wanted
    assert "changed" not in capsys.readouterr().err


def test_flipping_averages_the_logits_of_a_stream_with_fewer_classes(loaded):
    images = np.random.default_rng(0).integers(0, 256, (5, 16, 16, 3), np.uint8)
    stream = tf.data.Dataset.from_tensor_slices((images, [0, 1, 1, 0, 0]))
    stream.class_names = ["red", "blue"]
    uncropped = classifier.from_metadata(loaded.model, {**loaded.metadata, "eval_crop": 1.0})
    uncropped = dataclasses.replace(uncropped, tta="flip")
    found = scoring.score(uncropped, eval_data.open_split(uncropped, data=stream), 2)
    both = [np.log(loaded.model(each.astype("float32"))) for each in (images, images[:, :, ::-1])]
    assert not np.allclose(*both, atol=1e-3)
    wanted = special.softmax(np.mean(both, 0), 1)
    np.testing.assert_allclose(special.softmax(found.logits, 1), wanted, atol=1e-5)
    assert found.labels.tolist() == [2, 0, 0, 2, 2]


def test_a_foreign_multi_label_model_at_another_size_with_damage(tmp_path, capsys):
    pictures.mean_colour(activation="sigmoid").save(model := tmp_path / "theirs.keras")
    data = pictures.folders(tmp_path / "data", count=8)
    (data / "blue/001.png").write_bytes(b"not a picture")
    result = kcv_train.evaluate(model, data, class_names=pictures.COLOURS, image_size="20x28")
    files = [path for path in sorted(data.glob("*/*")) if path != data / "blue/001.png"]
    logits = np.array([np.mean(Image.open(path), (0, 1)) / 20 - 4 for path in files])
    truth = np.array([[path.parent.name == name for name in pictures.COLOURS] for path in files])
    wanted = float(np.mean(keras.losses.binary_crossentropy(truth * 1.0, logits, True)))
    assert result.loss == pytest.approx(wanted, abs=1e-5)
    assert (result.examples, result.damaged) == (23, [str(data / "blue/001.png")])
    assert (result.multi_label, result.top1, result.training_images) == (True, 20 / 23, None)
    assert "mAP" in str(result)
    err = capsys.readouterr().err
    assert "RGB pixels from 0 to 255; it gives sigmoid probabilities" in err
    assert "unknown whether" in err


@pytest.mark.parametrize(
    ("shape", "units", "activation"),
    [((None, None, 3), 4, None), ((8, 8, 1), 4, "softmax"), ((8, 8), 1, "sigmoid")],
)
def test_a_foreign_model_keeps_its_probabilities(shape, units, activation):
    keras.utils.set_random_seed(0)
    pool = keras.layers.Flatten() if shape[0] else keras.layers.GlobalMaxPooling2D()
    scaled = [keras.Input(shape), keras.layers.Rescaling(1 / 255), pool]
    theirs = keras.Sequential([*scaled, keras.layers.Dense(units, activation)])
    ours = classifier_loading.load(theirs, image_size=(8, 8))
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8))
    given = np.float32(picture if shape[-1] == 3 else picture.convert("F"))
    wanted = np.array(theirs(given.reshape(1, 8, 8, *shape[2:])))
    wanted = special.softmax(wanted) if activation is None else wanted
    found = ours.probabilities(ours.logits(np.array(picture)[None]))
    np.testing.assert_allclose(found[:, -units:], wanted, atol=1e-5)
    assert (len(ours.class_names), ours.multi_label) == (max(units, 2), False)


def test_code_in_a_model_file_is_not_run(tmp_path):
    layers = [keras.Input((4, 4, 3)), keras.layers.Lambda(lambda x: x[:, 0, 0])]
    keras.Sequential(layers).save(tmp_path / "code.keras")
    with pytest.raises(UsageError, match=r"cannot load .*Lambda"):
        classifier_loading.load(tmp_path / "code.keras")


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_is_dropped_unless_the_machine_has_it(policy, tmp_path, monkeypatch):
    pictures.mean_colour(policy).save(path := tmp_path / "mixed.keras")
    images = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3), np.uint8)
    plain = classifier_loading.load(path)
    wanted = special.softmax(images.mean((1, 2)) / 20, 1)
    np.testing.assert_allclose(plain.probabilities(plain.logits(images)), wanted, atol=1e-6)
    monkeypatch.setattr("kcv_train.runtime.machine.cpu_has_bfloat16", lambda: True)
    for onednn, expected in (("1", policy if policy == "mixed_bfloat16" else None), ("0", None)):
        monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", onednn)
        model = classifier_loading.load(path, as_trained=True).model
        assert precision.mixed_policy(model) == expected


@pytest.mark.parametrize(("multi_label", "binary"), [(False, False), (False, True), (True, False)])
def test_each_loss_is_the_one_that_training_uses(multi_label, binary):
    logits = np.random.default_rng(0).normal(0, 3, (4, 3)).astype("float32")
    rows = np.eye(3, dtype="float32")[[0, 2, 1, 1]]
    given = Predictions(logits, rows if multi_label else rows.argmax(1), None, "abc", multi_label)
    wanted = np.mean(
        ClassificationObjective(3, multi_label, 0.2, binary=binary).losses(rows, logits)
    )
    assert metrics.cross_entropy(given, smoothing=0.2, binary=binary) == pytest.approx(wanted)


def test_a_published_model_agrees_with_timm_on_numbered_labels(shared_data, tmp_path):
    with open(shared_data / "reference/timm_top1.csv") as file:
        rows = list(csv.reader(file))[1::60]
    lines = [f"{shared_data}/imagenet_sample/{name},{label}\n" for name, label, _ in rows]
    (tmp_path / "labels.csv").write_text("".join(["file_name,label\n", *lines]))
    result = kcv_train.evaluate("hf://timm/resnet18.a1_in1k", tmp_path)
    assert (result.examples, result.top1) == (9, 1)
    assert "tench" in str(result)


def test_a_run_s_reading_flags_are_not_needed_again(train, tmp_path, capsys):
    for name, first in (("old", 0), ("new", 50)):
        write_folders(tmp_path / name, {"scans": 20}, first_seed=first)
        rows = [
            f"{first + n:05},{'xy'[n % 2]},{'pq'[n // 10]},{int(n % 5 == 0)}" for n in range(20)
        ]
        put(tmp_path / name / "sheet.csv", "\n".join(["ref,dx,site,held", *rows]))
    run = train(data="old", label_column="dx", split_column="held", epochs=1, report=True)
    assert "Not used: the column" in (tmp_path / run.dir / "report.html").read_text()
    for data in (None, "new"):
        capsys.readouterr()
        result = kcv_train.evaluate(run.dir, data)
        assert [(row["name"], row["support"]) for row in result.per_class] == [("x", 2), ("y", 2)]
        assert "labels in `dx`, splits in `held`" in capsys.readouterr().err
