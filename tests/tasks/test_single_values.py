"""NumPy 1 turns an array of one value into a scalar in places where NumPy 2 does not."""

import numpy as np

from mtf_bert.config.heads import Head
from mtf_bert.objectives.masked_lm import weighted_means
from mtf_bert.tasks.classification.task import Classification
from mtf_bert.tasks.head_task import probabilities


def test_a_mean_over_one_example():
    assert weighted_means({"loss": np.full(1, 2, np.float32)}, np.ones(1)) == {"loss": 2}


def test_one_choice_and_one_label():
    assert probabilities(np.zeros(1, np.float32)).tolist() == [1]
    task = Classification("topic", Head("multilabel", ("sport",)))
    assert task.decode(None, [], {"logits": np.zeros((1, 1), np.float32)})["probabilities"] == {"sport": 0.5}
