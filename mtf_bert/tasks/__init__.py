"""One folder for each kind of task, which `registry` lists. Generic code knows a task only as a `TaskKind`."""
