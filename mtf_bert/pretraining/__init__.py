"""`pretrain`: `job` checks the settings, `data` finds or builds the records, and `training` trains."""
