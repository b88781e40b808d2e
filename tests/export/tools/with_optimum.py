"""Prints what Optimum or sentence-transformers makes of an export. It runs where mtf-bert is not installed."""

import json
import sys

import torch
from optimum.onnxruntime import ORTModelForFeatureExtraction, ORTModelForSequenceClassification
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoTokenizer, pipeline


def with_optimum(folder, kind, texts, query):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if kind == "embedder":
        inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        states = ORTModelForFeatureExtraction.from_pretrained(folder)(**inputs).last_hidden_state
        return torch.nn.functional.normalize((states * inputs["attention_mask"][..., None]).sum(1)).tolist()
    model = ORTModelForSequenceClassification.from_pretrained(folder)
    if kind == "reranker":
        inputs = tokenizer([query] * len(texts), texts, padding=True, truncation=True, return_tensors="pt")
        return model(**inputs).logits[:, 0].tolist()
    found = pipeline("text-classification", model, tokenizer=tokenizer)(texts, top_k=None, truncation=True)
    return [[x["score"] for x in sorted(each, key=lambda x: x["label"])] for each in found]


def with_sentence_transformers(folder, kind, texts, query):
    how = {"backend": "onnx", "model_kwargs": {"export": False}}
    if kind == "embedder":
        return SentenceTransformer(folder, **how).encode(texts).tolist()
    return CrossEncoder(folder, **how).predict([(query, text) for text in texts]).tolist()


if __name__ == "__main__":
    run = {"optimum": with_optimum, "sentence-transformers": with_sentence_transformers}[sys.argv[1]]
    print(json.dumps(run(**json.loads(sys.argv[2]))))
