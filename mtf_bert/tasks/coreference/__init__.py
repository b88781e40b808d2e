"""Coreference: mention ranking and cluster ranking, after Clark and Manning (2016), over the sharded encoder.

On the host: `cues` and `features` describe mentions, and `agent`, `search` and `second_stage` rank clusters.
In the graph: `layers`, `ranker`, `objectives` and `rewards`. `task` and `proposals` are the two tasks.
"""
