"""Coreference: mention ranking and cluster ranking, after Clark and Manning (2016), over the sharded encoder.

Files: `reader`, `writer`, `plain`, `predictions` and `scores`. On the host, `cues` and `features` describe mentions,
and `agent`, `learning_to_search` and `second_stage` rank clusters. In the graph: `head_layers`, `ranker`, `objectives`
and `rewards`. `task` and `proposals` are the two tasks.
"""
