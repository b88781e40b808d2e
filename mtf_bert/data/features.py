"""The names of a pre-training batch's features, beyond its tokens."""

PREDICTION_FEATURES = ("masked_lm_positions", "masked_lm_ids", "masked_lm_weights")
SAMPLE_SEEDS = "sample_seeds"
TEACHER_FEATURES = {
    **dict.fromkeys(("original_ids", "shown_ids", "is_candidate", "gumbel_noise"), ("seq",)),
    "is_taught": (),
}
