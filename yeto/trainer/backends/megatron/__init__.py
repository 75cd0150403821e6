"""The back end on megatron-core's layers and pipeline schedule.

MindSpeed must be imported before Megatron, so these modules import Megatron inside their functions.
"""
