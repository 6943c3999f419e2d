"""Tasks: the experiments that a config can run, such as pretraining, fine-tuning and retrieval.

`builtin/` has one file for each task, and `components/` has building blocks that those files use. The modules of
this package run any task and name none: `base.py` defines the interface, and `runner.py` is the entry point.
"""
