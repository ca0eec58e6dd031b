"""Pixel and target metrics for infrared small target detection."""

from .components import Target, find_targets
from .curves import Curves
from .evaluator import Evaluator

__all__ = ["Curves", "Evaluator", "Target", "find_targets"]
