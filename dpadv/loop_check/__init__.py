"""Checks that a user's own training loop treats each record alone. docs/loop-check.md has the method.

While the loop runs, `tracer` notes the ops between the loader's batch and backward() as a `graph`. At the step,
`program` takes out those that the gradient depends on. If that program is new, `probe` runs it on made-up records,
beside different ones and in batches of different sizes, and each record must come out the same.
"""
