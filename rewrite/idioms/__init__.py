"""Recognizing layers by what they compute, however they are spelled, in TensorFlow and ONNX graphs alike.

A matcher reads a graph through a `View` and never edits it. It yields matches, which are frozen values such as a
`Norm`. The rewrites are in `passes/simplify/`, `passes/fusing/` and `onnx/fusing/`.

To add an idiom:

1. Write a module with a frozen dataclass for the match, and a function that starts at the layer's rarest op.
2. State the layer as a formula (see `formulas.py`), and not as a list of spellings. For an op that no `Kind` covers,
   add one, with a row in the table of each view: `passes/simplify/view.py` and `onnx/fusing/view.py`.
3. Check with `stays_inside` that nothing else reads the tensors that a rewrite would remove.
4. Write one rewrite for each backend, with its graph before and after in its docstring.
5. Add its spellings and look-alikes to `tests/support/idioms.py`. A property test runs them through both backends.
"""
