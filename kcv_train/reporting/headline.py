"""The words and figures at the top of a run's page."""

from typing import NamedTuple

from kcv_train.reporting import formatting
from kcv_train.reporting.snapshot import StoredRun
from kcv_train.runs.history import Row
from kcv_train.utils.text import plural


class Figure(NamedTuple):
    label: str
    value: str
    remark: str = ""


def status(run: StoredRun) -> str:
    done = int(run.rows[-1]["epoch"]) if run.rows else 0
    planned = run.settings.get("epochs") if run.class_names else None
    progress = plural(done, "epoch")
    if run.rows and not run.class_names and "step" in run.rows[-1]:
        progress = plural(run.rows[-1]["step"], "step")
    elif planned and done < planned:
        progress = f"{done:,} of {plural(planned, 'epoch')}"
    if run.settings.get("dry_run"):
        return "Dry run"
    if not run.results:
        return f"Unfinished: {progress} so far"
    return f"{'Stopped early' if planned and done < planned else 'Finished'} after {progress}"


def description(run: StoredRun) -> list[str]:
    settings, parts = run.settings, []
    if not run.class_names and formatting.is_number(settings.get("parameters")):
        parts.append(plural(settings["parameters"], "parameter"))
    if not run.class_names and run.seconds:
        parts.append(f"{formatting.duration(run.seconds)} of training")
    if run.class_names:
        start = "pretrained" if settings.get("pretrained") else "from scratch"
        parts.append(f"{formatting.setting(settings.get('model_name'))}, {start}")
        if settings.get("teacher"):
            parts.append("distilled")
        kind = ", multi-label" if run.record.multi_label else ""
        parts.append(plural(len(run.class_names), "class") + kind)
        parts.append(plural(run.record.data["train"]["examples"], "training image"))
        if size := settings.get("image_size"):
            parts.append("{}\N{MULTIPLICATION SIGN}{} px".format(*size))
    return parts


def figures(run: StoredRun) -> list[Figure]:
    """Returns a classifier's results, the headline first."""
    if not (run.rows and run.class_names):
        return []
    found = _scores(run)
    if run.seconds:
        best = run.best if len(run.rows) > 1 else None
        remark = f"best at epoch {best['epoch']:,.0f}" if best else ""
        found.append(Figure("Training time", formatting.duration(run.seconds), remark))
    return found


def _scores(run: StoredRun) -> list[Figure]:
    best, test = run.best or {}, (run.results or {}).get("test")
    validation = run.validation or {}
    # A sample's measures are not those that the run logged.
    measures = {} if validation.get("sampled_from") else validation.get("measures", {})
    name = "mAP" if run.record.metric == "map" else "top-1"
    examples = measures.get("examples") or run.record.data["validation"]["examples"]
    remark = f"on {plural(examples, 'image')}"
    if run.record.metric == "accuracy" and (interval := measures.get("top1_interval")):
        remark += ", 95% interval {} to {}".format(*map(formatting.percent, interval))
    found = [
        Figure(
            f"Validation {name}", formatting.percent(best.get(f"val_{run.record.metric}")), remark
        )
    ]
    if test:
        found.append(
            Figure(
                f"Test {name}", formatting.percent(test.get(run.record.metric)), "the test split"
            )
        )
    if run.record.metric == "map":
        found.append(
            Figure("Macro F1", formatting.percent(best.get("val_f1")), "at a threshold of 0.5")
        )
    elif len(run.class_names) > 5:
        found.append(Figure("Top-5", formatting.percent(best.get("val_top5_accuracy"))))
    if run.record.metric == "accuracy" and measures:
        balanced = formatting.percent(measures["balanced_accuracy"])
        found.append(Figure("Balanced accuracy", balanced, "mean recall"))
    found.append(Figure("Validation loss", formatting.number(best.get("val_loss"))))
    return found


def worse_than_probe(rows: list[Row], metric: str) -> str | None:
    """`rows` are those of a run whose first epoch was the probe's."""
    scores = [row[f"val_{metric}"] for row in rows if f"val_{metric}" in row]
    if not scores or not scores[-1] < scores[0]:
        return None
    return (
        f"The last epoch scores {formatting.percent(scores[-1])}, below the probe's "
        f"{formatting.percent(scores[0])}, so training the backbone did not help. The best epoch's "
        "model is kept. Try a lower `--initial_learning_rate`, or a larger `--freeze`."
    )


def remarks(run: StoredRun) -> list[str]:
    """Returns what a reader of the headline should also know."""
    found, best = [], run.best
    if not best:
        return []
    if run.settings.get("probe") and (worse := worse_than_probe(run.rows, run.record.metric)):
        found.append(worse)
    measures = (run.validation or {}).get("measures")
    if measures and run.record.metric == "accuracy":
        commonest = max(each["support"] for each in measures["per_class"]) / measures["examples"]
        if measures["top1_interval"][0] <= commonest:
            found.append(
                "This is not clearly better than always answering the commonest class, which "
                f"scores {formatting.percent(commonest)}."
            )
    losses = [row for row in run.rows if {"loss", "val_loss"} <= row.keys()]
    if losses:
        lowest, last = min(losses, key=lambda row: row["val_loss"]), losses[-1]
        risen = last["val_loss"] > 1.1 * lowest["val_loss"] and last["loss"] < lowest["loss"]
        if risen and last["epoch"] - lowest["epoch"] >= 3:
            found.append(
                f"Since epoch {lowest['epoch']:,.0f} the validation loss has risen while the "
                "training loss fell, a sign of overfitting. Try more data, stronger augmentation "
                "or `--weight_decay`."
            )
    return found
