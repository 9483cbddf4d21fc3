"""The commands. `keepstep check` is in `check`, and `keepstep run` reaches a job in these steps:

    run                 starts the command, with the folder `site` at the front of PYTHONPATH
    config_file         reads the file of options, which the environment then carries
    site/sitecustomize  runs as each Python process starts, and waits for torch or a trainer to be imported
    hooks               wraps a Trainer's constructor, and the two ends of the default process group
    rank_process        watches a rank's own code between those two ends

Lightning needs no hook, since it discovers keepstep by itself. Only `check` and `rank_process` import torch.
"""
