"""Why a text was flagged, and how a classifier's heads react to a set of attacks."""

from .analysis import Analysis
from .explanation import Explanation, explain_text

__all__ = ["Analysis", "Explanation", "explain_text"]
