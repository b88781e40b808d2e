"""Limits that the settings of several commands share."""

MAX_SEQ_LENGTH = 1 << 16
MAX_BATCH_SIZE = 1 << 20
MAX_STEPS = 2**31 - 1
