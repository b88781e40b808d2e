from mtf_bert.reporting.scores import shown_scores


def test_few_scores_share_a_line_and_many_make_a_table():
    assert shown_scores({"eval_f1": 0.5, "eval_auc": 1}) == " eval_auc 1.0000, eval_f1 0.5000"
    many = {f"{task}_eval_{name}": 0.25 for task in ("my_topic", "tags") for name in ("f1", "loss", "accuracy")}
    assert shown_scores(many | {"tags_eval_recall": 12.5}).splitlines() == [
        "",
        "                 my_topic     tags",
        "  eval_accuracy    0.2500   0.2500",
        "  eval_f1          0.2500   0.2500",
        "  eval_loss        0.2500   0.2500",
        "  eval_recall              12.5000",
    ]
