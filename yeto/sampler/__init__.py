"""The workers that run on engines: the sampler, which turns grants into samples, the teacher and the evaluation.

Begin with `worker.py`. `rollouts/` takes one prompt to a group, and `weight_updater.py` brings the releases.
"""
