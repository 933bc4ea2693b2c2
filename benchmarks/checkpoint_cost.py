"""Runs `kcv-train train` with the given flags, and prints the fraction of `fit()` spent saving.

python benchmarks/checkpoint_cost.py --recipe imagenet --model_name ResNet50V2 --data RECORDS
"""

import collections
import functools
import sys
import time
from typing import Any

from contenders.ours import set_up_as_command

from kcv_train.cli.main import run

SECONDS: dict[str, float] = collections.defaultdict(float)


def time_calls(owner: type, method: str, name: str) -> None:
    original = getattr(owner, method)

    @functools.wraps(original)
    def timed(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        try:
            return original(*args, **kwargs)
        finally:
            SECONDS[name] += time.perf_counter() - start

    setattr(owner, method, timed)


if __name__ == "__main__":
    set_up_as_command()
    from kcv_train.training.callbacks.checkpointer import Checkpointer
    from kcv_train.training.callbacks.epoch_files import EpochFiles
    from kcv_train.training.fitting import Fitting

    time_calls(Fitting, "fit", "fit()")
    time_calls(Checkpointer, "save", "checkpoints")
    time_calls(EpochFiles, "on_epoch_end", "saved models and metrics.csv")
    status = run(["train", *sys.argv[1:]])
    for name, seconds in SECONDS.items():
        print(f"{name}: {seconds:.1f} s, {seconds / SECONDS['fit()']:.2%}")
    sys.exit(status)
