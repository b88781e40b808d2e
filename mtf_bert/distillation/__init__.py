"""`distill`: fine-tuning, with a teacher's outputs as one more feature of each row.

`job` checks the settings, `teacher` and `student` open the two models, and one of the `lessons` reads the data.
`training` has the teacher answer each row once, trains with one of the `losses`, and ends with the `comparison`.
"""
