# ModernBERT-base's first phase (Warner et al., 2024): 1.719 trillion tokens at length 1,024, 3 billion of them warm-up.
# Their 250 billion at length 8,192 are left out. Their last 50 billion, over which the learning rate falls as 1 - sqrt,
# are taken here at length 1,024, and it falls in a line. Their weight decay of 1e-5 at the peak rate is our 0.0125.
# They also used StableAdamW with a beta2 of 0.98, a batch that grows over the first 50 billion tokens, dropout of 0.1
# after attention, and a rotary base of 10,000 in every block of the first phase.
bert_config_file: modern_base
vocab_type: bpe
vocab_size: 50368
max_seq_length: 1024
initial_mask_prob: 0.3
final_mask_prob: 0.3
train_batch_size: 4608
num_accumulation_steps: 12
learning_rate: 8.0e-4
weight_decay_rate: 0.0125
lr_hold_proportion: 0.972
num_train_steps: 375000
num_warmup_steps: 640
precision: bfloat16
steps_per_eval: 5000
save_checkpoints_steps: 1000
