"""Pods of every mode come and go while parts of the cluster fail. `bench.soak` runs it for longer."""
