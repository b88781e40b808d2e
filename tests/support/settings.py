"""The classes of settings as the commands have them: with those of every kind of task."""

from mtf_bert.config import finetuning, using
from mtf_bert.tasks.registry import with_task_options, with_task_settings

TaskSettings, FinetuneSettings = map(with_task_settings, (finetuning.TaskSettings, finetuning.FinetuneSettings))
PredictSettings, PredictionOptions = map(with_task_options, (using.PredictSettings, finetuning.LongTextSettings))
