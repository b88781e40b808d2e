train_file: topic.csv
