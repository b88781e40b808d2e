# ELECTRA-small (Clark et al., 2020).
bert_config_file: electra_small
objective: electra
local_start: false
generator_hidden_size: 0.25
disc_weight: 50
mask_prob: 0.15
vocab_size: 30522
max_seq_length: 128
train_batch_size: 128
learning_rate: 5.0e-4
num_train_steps: 1000000
num_warmup_steps: 10000
precision: bfloat16
steps_per_eval: 10000
save_checkpoints_steps: 5000
