"""The real step at full size, on tensors that have shapes and no values. It leans on private parts of torch.

Begin with `step.py`.
"""
