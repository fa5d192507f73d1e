"""Plumbing on top of JAX: pytrees, derivative rules, control flow, batching and meshes."""
