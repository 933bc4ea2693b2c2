"""The split of the flower photos that the manual's figures use."""

import pathlib
import shutil

Photos = list[tuple[pathlib.Path, int]]


def splits(source: pathlib.Path, per_class: int = 200) -> dict[str, Photos]:
    """Of each class, the first 200 files by name train and the last 50 validate."""
    classes = [sorted(folder.iterdir()) for folder in sorted(source.iterdir()) if folder.is_dir()]
    return {
        name: [(path, label) for label, files in enumerate(classes) for path in files[part]]
        for name, part in (("train", slice(per_class)), ("validation", slice(-50, None)))
    }


def as_folders(source: pathlib.Path, target: pathlib.Path, per_class: int = 200) -> pathlib.Path:
    for name, photos in splits(source, per_class).items():
        for path, _ in photos:
            (target / name / path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target / name / path.parent.name)
    return target


def unlabelled(source: pathlib.Path, target: pathlib.Path, per_class: int) -> pathlib.Path | None:
    """Copies the training photos beyond `per_class` to one folder, if there are any."""
    rest = set(splits(source)["train"]) - set(splits(source, per_class)["train"])
    target.mkdir(parents=True)
    for number, (path, _) in enumerate(sorted(rest)):
        shutil.copy(path, target / f"{number:04}{path.suffix}")
    return target if rest else None
