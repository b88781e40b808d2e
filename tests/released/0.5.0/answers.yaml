train_file: answers.json
