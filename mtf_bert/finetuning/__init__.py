"""`finetune`: `job` checks the settings, `reading` makes a `Problem` of each task's files, and `training` trains."""
