from kcv_train.runs.record import ResolvedSettings
from kcv_train.training import plan


def plan_of(config, batch_size, learning_rate, steps_per_epoch):
    return plan.make(config, ResolvedSettings(batch_size, learning_rate, steps_per_epoch))
