"""A loss and an advantage to start from. As they stand, the loss is GRPO's, and the advantage goes by the median."""

import statistics

import torch


def clipped_loss(log_probs, old_log_probs, advantages):
    ratio = (log_probs - old_log_probs).exp()
    loss = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2))
    loss = torch.where(advantages < 0, torch.minimum(loss, -3 * advantages), loss)
    return loss, {"ratio": ratio.detach()}


def above_the_median(rewards):
    middle = statistics.median(rewards)
    return [reward - middle for reward in rewards]
