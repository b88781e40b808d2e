"""The names of a batch's features, beyond its tokens."""

PACKED_FEATURES = {"position_ids": ("seq",), "example_ids": ("seq",)}
PREDICTION_FEATURES = ("masked_lm_positions", "masked_lm_ids", "masked_lm_weights")
SAMPLE_SEEDS = "sample_seeds"
TEACHER_FEATURES = {
    **dict.fromkeys(("original_ids", "shown_ids", "is_candidate", "gumbel_noise"), ("seq",)),
    "is_taught": (),
}
