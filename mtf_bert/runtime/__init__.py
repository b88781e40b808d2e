"""Runs StableHLO programs on PJRT devices, in one process or several. It needs JAX and NumPy, and no TensorFlow.

Process 0, the leader, decides everything. It sends each program, weight and batch to a `Group` of processes, itself
among them. The others, its followers, only hold slices and run programs.
"""
