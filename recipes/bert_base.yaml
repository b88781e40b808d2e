# BERT-base as Devlin et al. (2019) trained it, for the nine tenths of the steps that were at length 128.
bert_config_file: base
vocab_size: 30522
max_seq_length: 128
max_predictions_per_seq: 20
train_batch_size: 256
learning_rate: 1.0e-4
weight_decay_rate: 0.01
num_train_steps: 900000
num_warmup_steps: 10000
precision: bfloat16
steps_per_eval: 10000
save_checkpoints_steps: 5000
