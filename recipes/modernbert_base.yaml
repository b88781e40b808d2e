# ModernBERT-base's first phase (Warner et al., 2024), at length 1,024. Its authors used StableAdamW, a growing batch,
# a rotary base of 10,000 in every block, and a separate last phase of decay; here the rate falls over the last 3%.
bert_config_file: modern_base
vocab_type: bpe
vocab_size: 50368
max_seq_length: 1024
initial_mask_prob: 0.3
final_mask_prob: 0.3
train_batch_size: 4608
learning_rate: 8.0e-4
weight_decay_rate: 0.0125
lr_hold_proportion: 0.97
num_train_steps: 375000
num_warmup_steps: 640
steps_per_eval: 5000
save_checkpoints_steps: 1000
