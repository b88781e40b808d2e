train_file: entities.conll
