"""Runs the Python blocks of the docs, with small local models and few steps."""

import ast
import re

HUB_NAME = re.compile(r"(google|google-bert|sentence-transformers)/|uncased_L")
LOCAL_MODEL = "released"
"""The folder that stands in for a hub name."""
_SMALLER_VALUES = {
    "cross-encoder/ms-marco-MiniLM-L6-v2": "reranker",
    2307: 7,  # a token id past the end of a small vocabulary
    "Emma had lived with her father. She loved him.": "w10 w1 . w11 w1 .",  # as in tests/support/coreference.py
}
_SMALLER_RUNS = {
    "mtf_bert.finetune": {"num_train_steps": 2},
    "mtf_bert.pretrain": {"num_train_steps": 2, "bert_config_file": "small.json"},
}


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.S)


class _AtSmallSize(ast.NodeTransformer):
    def visit_Constant(self, node):
        if isinstance(node.value, str) and HUB_NAME.match(node.value):
            return ast.Constant(LOCAL_MODEL)
        return ast.Constant(_SMALLER_VALUES.get(node.value, node.value))

    def visit_Call(self, node):
        self.generic_visit(node)
        smaller = _SMALLER_RUNS.get(ast.unparse(node.func), {})
        node.keywords = [each for each in node.keywords if each.arg not in smaller]
        node.keywords += [ast.keyword(name, ast.Constant(value)) for name, value in smaller.items()]
        return node

    def visit_Expr(self, node):
        """Turns the statement `f(x)` into `returned["f"] = f(x)`."""
        self.generic_visit(node)
        if not isinstance(node.value, ast.Call):
            return node
        return ast.parse(f"returned[{ast.unparse(node.value.func)!r}] = {ast.unparse(node.value)}").body[0]


def run_block(block, names):
    """Runs a block with `names` as its globals. `names["returned"]` gets the results that the block discards."""
    names.setdefault("returned", {})
    exec(ast.unparse(_AtSmallSize().visit(ast.parse(block))), names)
