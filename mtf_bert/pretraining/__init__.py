"""`pretrain`: `job` checks settings, `data` finds or builds records, `mixing` weighs them, and `training` trains."""
