"""A text or a pair, to one label, several labels or a number. This includes GLUE and XNLI."""
