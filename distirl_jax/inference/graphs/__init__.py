"""Converts a query, which is written once in JAX, to a small graph that NumPy or ONNX can run.

`tracing` lists the JAX primitives that depend on the query's inputs, `lowering` rewrites them as
the few operations of `graph`, and `numpy_backend` runs those.
"""
